"""How byte-level BPE cuts text into words, for each value of `tokenizer.ggml.pre`."""

from dataclasses import dataclass
from typing import Literal

from nopal.errors import ModelError
from nopal.files import ModelFile


@dataclass(frozen=True, init=False)
class PreTokenizer:
    """Regular expressions, in Oniguruma's syntax, each of which cuts the words of the one before.

    `normalize` is a Unicode form to apply first. With `ignore_merges`, a word that is in the
    vocabulary is one token whatever the merges say. `bos` is for files without `add_bos_token`.
    """

    patterns: tuple[str, ...]
    normalize: Literal["NFC", "NFD", "NFKC", "NFKD"] | None
    ignore_merges: bool
    bos: bool

    def __init__(
        self,
        *patterns: str,
        normalize: Literal["NFC", "NFD", "NFKC", "NFKD"] | None = None,
        ignore_merges: bool = False,
        bos: bool = False,
    ) -> None:
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError("each pattern of a PreTokenizer is a string")
        if normalize not in (None, "NFC", "NFD", "NFKC", "NFKD"):
            raise ValueError(f"{normalize!r} is not a Unicode normalization form")
        vars(self).update(
            patterns=patterns, normalize=normalize, ignore_merges=ignore_merges, bos=bos
        )


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"

KNOWN = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), PreTokenizer(_GPT4, ignore_merges=True, bos=True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer(_GPT4)),
    "gpt-2": PreTokenizer(_GPT2),
    "smollm": PreTokenizer(r"\p{N}", _GPT2),
    "tekken": PreTokenizer(_cased("", r"\p{N}"), ignore_merges=True, bos=True),
    "gpt-4o": PreTokenizer(_cased(f"{_CONTRACTION}?", r"\p{N}{1,3}")),
}


def named_by(file: ModelFile) -> PreTokenizer:
    name = file.get("tokenizer.ggml.pre", str, None)
    if name not in KNOWN:
        problem = "is missing" if name is None else f"is {name[:80]!r}, which is not known"
        raise ModelError(
            f"{file.path}: tokenizer.ggml.pre {problem}. Override it with `--override-kv "
            "tokenizer.ggml.pre=NAME`, or `overrides=` of nopal.load, where NAME is one of "
            f"{', '.join(KNOWN)}; or extend Nopal with a plugin that has the `tokenizer` hook"
        )
    return KNOWN[name]
