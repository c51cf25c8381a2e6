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


def pre_tokenizer_keys(spec: Mapping[str, Any], name: str | None) -> dict[str, Any] | None:
    """The name whose patterns are this tokenizer's, unless one is given, and how they differ."""
    forms = [stage["type"] for stage in stages(spec.get("normalizer"))]
    own = {
        "ignore_merges": bool(spec["model"].get("ignore_merges")),
        "normalizer.nfc": "NFC" in forms,
    }

    def differences(name: str) -> dict[str, Any]:
        usual = (KNOWN[name].ignore_merges, KNOWN[name].normalize == "NFC")
        return {key: own[key] for key, value in zip(own, usual, strict=True) if own[key] != value}

    if name is None and forms in ([], ["NFC"]):
        found = tuple(filter(None, map(_effect, stages(spec.get("pre_tokenizer")))))
        names = [name for name, known in KNOWN.items() if known.patterns == found]
        name = min(names, key=lambda name: len(differences(name)), default=None)
    if name is None:
        return None
    return {"pre": name} | (differences(name) if name in KNOWN else {})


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
