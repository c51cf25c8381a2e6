"""How byte-level BPE cuts text into words, for each value of `tokenizer.ggml.pre`."""

import warnings
from dataclasses import dataclass
from typing import Literal

from nopal.errors import ModelError, NopalWarning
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


def _cased(suffix: str, digits: str, without: str = "", trailing: str = r"\r\n/") -> str:
    upper, lower = (f"[{case}&&[^{without}]]" if without else case for case in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}|{_SYMBOLS}[{trailing}]*|{_SPACES}"


def _gpt4(digits: str, letters: str = r"\p{L}", symbols: str = _SYMBOLS) -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letters}+|{digits}|{symbols}[\r\n]*|{_SPACES}"


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_EASTERN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# Letters that have a case, less the blocks that DeepSeek's own list leaves out.
_CASED_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{AB6F}\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}]]+"
)
_DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)

# The names are llama.cpp's. Of those in a row, conversion writes the first.
_TABLE = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": PreTokenizer(
        _gpt4(_DIGITS), ignore_merges=True, bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_gpt4(_DIGITS)),
    "glm4": PreTokenizer(_gpt4(_DIGITS), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_gpt4(_DIGIT), normalize="NFC"),
    "stablelm2 megrez hunyuan kormo solar-open": PreTokenizer(_gpt4(_DIGIT)),
    "qwen35": PreTokenizer(_gpt4(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+")),
    "seed-coder": PreTokenizer(
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
    ),
    "minicpm5": PreTokenizer(_DIGITS, _gpt4(r"\p{N}+"), ignore_merges=True),
    "tekken pixtral": PreTokenizer(_cased("", _DIGIT), ignore_merges=True, bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(_cased(f"{_CONTRACTION}?", _DIGITS)),
    "kimi-k2": PreTokenizer(
        r"\p{Han}+|" + _cased(f"{_CONTRACTION}?", _DIGITS, r"\p{Han}", r"\r\n"), ignore_merges=True
    ),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum exaone4 a.x-4.0 granite-docling": (
        PreTokenizer(_GPT2)
    ),
    "modern-bert": PreTokenizer(_GPT2, normalize="NFC"),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer(_DIGIT, _GPT2),
    "falcon": PreTokenizer(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]"),
    "bloom poro-chat gpt3-finnish": PreTokenizer(_BLOOM),
    "viking": PreTokenizer(_BLOOM, _DIGIT),
    "deepseek-llm": PreTokenizer(
        r"[\r\n]",
        _CASED_LETTERS,
        "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+$",
        _EASTERN,
        r"\p{N}+",
    ),
    "deepseek-coder": PreTokenizer(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT),
    "deepseek-v3 hunyuan-dense": PreTokenizer(
        _DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK3
    ),
    "default": PreTokenizer(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
}
KNOWN = {name: rules for names, rules in _TABLE.items() for name in names.split()}
_OVERRIDE = "`--override-kv tokenizer.ggml.pre=NAME`, or `overrides=` of nopal.load"


def named_by(file: ModelFile) -> PreTokenizer:
    """The rules that the file names, with the changes to them that it lists."""
    name = file.get("tokenizer.ggml.pre", str, "")
    if not name:
        warnings.warn(
            f"{file.path} has no tokenizer.ggml.pre, so text is split by a general rule, which may "
            f"make replies worse. Get a newer file, or name the model's rule with {_OVERRIDE}",
            NopalWarning,
            stacklevel=2,
        )
    rules = KNOWN.get(name or "default")
    if rules is None:
        raise ModelError(
            f"{file.path}: tokenizer.ggml.pre is {name[:80]!r}, which is not known. Override it "
            f"with {_OVERRIDE}, where NAME is one of {', '.join(KNOWN)}; or extend Nopal with a "
            "plugin that has the `tokenizer` hook"
        )
    composes = file.get("tokenizer.ggml.normalizer.nfc", bool, rules.normalize == "NFC")
    return PreTokenizer(
        *rules.patterns,
        normalize="NFC" if composes else None,
        ignore_merges=file.get("tokenizer.ggml.ignore_merges", bool, rules.ignore_merges),
        bos=rules.bos,
    )
