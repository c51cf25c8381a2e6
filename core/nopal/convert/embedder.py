"""What sentence-transformers keeps beside a model: its pooling, and the longest text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nopal.convert.folder import read_json, read_modules
from nopal.errors import ModelError

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # GGUF's numbers
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}  # pooling_mode_X, where X is not the mode


@dataclass(frozen=True)
class Embedder:
    pooling_type: int
    length: int | None


def read_embedder(folder: Path) -> Embedder | None:
    pooling = None
    for kind, path in read_modules(folder):
        if kind == "Pooling":
            pooling = _pooling_type(folder / path / "config.json")
        elif kind not in ("Transformer", "Normalize"):
            raise ModelError(
                f"{folder / 'modules.json'} lists a {kind} module; only Transformer, Pooling and "
                "Normalize are supported"
            )
    if pooling is None:
        return None
    where = folder / "sentence_bert_config.json"
    settings, tokenizer = read_json(where), read_json(folder / "tokenizer_config.json")
    if settings.get("do_lower_case") and not tokenizer.get("do_lower_case"):
        raise ModelError(f"{where}: do_lower_case is not supported on a cased tokenizer")
    length = settings.get("max_seq_length")
    if length is not None and (type(length) is not int or length < 1):
        raise ModelError(f"{where}: max_seq_length should be a positive int, not {length!r:.60}")
    usual = tokenizer.get("model_max_length")
    return Embedder(pooling, length or (usual if type(usual) is int and usual > 0 else None))


def _pooling_type(path: Path) -> int:
    config = read_json(path, required=True)
    flags = [key.removeprefix("pooling_mode_") for key in config if config[key] is True]
    modes: Any = config.get("pooling_mode") or [
        _FLAGS.get(flag, flag) for flag in flags if flag not in config
    ]
    match modes:
        case str(mode) | [str(mode)] if mode in _POOLING_TYPES:
            return _POOLING_TYPES[mode]
    raise ModelError(
        f"{path} asks for the pooling {modes!r:.80}; supported is one of "
        f"{', '.join(_POOLING_TYPES)}"
    )
