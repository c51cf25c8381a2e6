"""Name the way that a byte BPE's tokenizer.json splits text, as `tokenizer.ggml.pre` does."""

from collections.abc import Mapping
from typing import Any

from nopal.text.pre_tokenizers import KNOWN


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
    names = [name for name, known in KNOWN.items() if known.patterns == found]
    # Names that share a pattern differ in whether a word in the vocabulary skips the merges.
    skips = bool(spec["model"].get("ignore_merges"))
    return min(names, key=lambda name: KNOWN[name].ignore_merges != skips, default=None)


def _effect(stage: Mapping[str, Any]) -> str:
    """The pattern that the stage splits by, which is empty if it does not split."""
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return KNOWN["gpt-2"].patterns[0] if stage.get("use_regex", True) else ""
        case {"type": "Digits", "individual_digits": True}:
            return r"\p{N}"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior}:
            # A pattern for words matches all text, so keeping only the matches isolates them.
            if (behavior, stage.get("invert", False)) in (("Isolated", False), ("Removed", True)):
                return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return "unknown"
