"""Name the way that a byte BPE's tokenizer.json splits text, as `tokenizer.ggml.pre` does."""

from collections.abc import Mapping
from typing import Any

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SHORTENED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD, _CAPITALS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = rf"{_SHORTENED}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_WORD}|{_CAPITALS}|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_WORD}{_SHORTENED}?|{_CAPITALS}{_SHORTENED}?|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}"
_BY_STAGES = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA3,): "llama-bpe",
    (_TEKKEN,): "tekken",
    (_GPT4O,): "gpt-4o",
}


def stages(part: Any) -> list[Mapping[str, Any]]:
    """The members of a normalizer, pre-tokenizer, processor or decoder, out of any Sequence."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    (members,) = (value for value in part.values() if isinstance(value, list))
    return [stage for member in members for stage in stages(member)]


def pre_tokenizer_name(spec: Mapping[str, Any]) -> str | None:
    """The name whose rules are this tokenizer's, if there is one."""
    if stages(spec.get("normalizer")):
        return None
    found = tuple(filter(None, map(_effect, stages(spec.get("pre_tokenizer")))))
    name = _BY_STAGES.get(found)
    if name == "llama-bpe" and not spec["model"].get("ignore_merges"):
        return "smaug-bpe"  # the same pattern, but a word in the vocabulary is still merged up to
    return name


def _effect(stage: Mapping[str, Any]) -> str:
    """A word or a pattern for how the stage splits, which is empty if it does not."""
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if stage.get("use_regex", True) else ""
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior}:
            # These patterns match all text, so keeping only the matches also isolates them.
            if (behavior, stage.get("invert", False)) in (("Isolated", False), ("Removed", True)):
                return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return "unknown"
