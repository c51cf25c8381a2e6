"""The maker's sampling defaults, from generation_config.json."""

from pathlib import Path
from typing import Any

from nopal.convert.folder import read_json
from nopal.errors import ModelError

_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def sampling_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    config = read_json(path)
    keys = {}
    for name, (key, kind) in _KEYS.items():
        if (value := config.get(name)) is not None:
            if type(value) not in (int, float) or not abs(value) < 1 << 31:
                raise ModelError(f"{path}: {name} should be a number, not {value!r:.60}")
            keys[key] = kind(value)
    if config.get("do_sample") is False:
        keys["temp"] = 0.0
    forbidden = config.get("suppress_tokens") or []
    if not isinstance(forbidden, list) or not all(
        type(t) is int and 0 <= t < 1 << 31 for t in forbidden
    ):
        raise ModelError(f"{path}: suppress_tokens should be a list of ids, not {forbidden!r:.60}")
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    return metadata | {"tokenizer.ggml.suppress_tokens": forbidden or None}
