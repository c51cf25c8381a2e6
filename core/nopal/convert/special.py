"""The GGUF keys for a checkpoint's special tokens and chat templates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nopal.convert.folder import read_json, read_model_text
from nopal.convert.splitting import stages
from nopal.errors import ModelError
from nopal.hooks.conversion import Checkpoint

Json = Mapping[str, Any]


def special_ids(
    checkpoint: Checkpoint, spec: Json, settings: Json, texts: Sequence[str]
) -> dict[str, Any]:
    """Keys under `tokenizer.ggml`. The tokenizer's own files know best, then the configs."""
    named = (settings, read_json(checkpoint.folder / "special_tokens_map.json"))
    configs = (checkpoint.folder / name for name in ("generation_config.json", "config.json"))
    numbered = {path: read_json(path) for path in configs}
    ids: dict[Any, int] = {text: id_ for id_, text in enumerate(texts)}

    def candidates(role: str) -> list[int]:
        found: list[Any] = []
        for token in (file.get(f"{role}_token") for file in named):
            found.append(ids.get(token["content"] if isinstance(token, dict) else token))
        for path, file in numbered.items():
            given = file.get(f"{role}_token_id")
            listed = given if isinstance(given, list) else [given]
            found += [token_id(id_, path) for id_ in listed if id_ is not None]
        return list(dict.fromkeys(n for n in found if n is not None and 0 <= n < len(texts)))

    roles = {"bos": "bos", "unknown": "unk", "padding": "pad"}
    keys: dict[str, Any] = {
        f"{key}_token_id": next(iter(candidates(role)), None) for key, role in roles.items()
    }
    ends = candidates("eos")
    # GGUF has three keys that every runtime stops on; ids past those need the list.
    ends[1:] = sorted(ends[1:], key=lambda id_: "eom" in texts[id_])
    keys |= zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends, strict=False)
    keys["eos_token_ids"] = np.array(ends, np.int32) if len(ends) > 3 else None
    first = _leading_token(spec)
    if first in ids:
        keys["bos_token_id"] = ids[first]
    add = settings.get("add_bos_token")
    add = add if isinstance(add, bool) else first is not None or not spec
    keys["add_bos_token"] = add and keys["bos_token_id"] is not None
    return keys


def token_id(value: object, path: Path) -> int:
    if type(value) is not int:
        raise ModelError(f"{path}: the token id {value!r:.40} is not an integer")
    return value


def _leading_token(spec: Json) -> str | None:
    for stage in stages(spec.get("post_processor")):
        match stage:
            case {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": str(text)}}, *_],
            }:
                return text
    return None


def chat_templates(folder: Path, settings: Json) -> dict[str, Any]:
    """`tokenizer.chat_template`, and any others by name."""
    given = (read_json(folder / "chat_template.json") or settings).get("chat_template") or []
    if isinstance(given, str):
        given = [{"name": "default", "template": given}]
    templates = {str(entry["name"]): str(entry["template"]) for entry in given}
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_model_text(path)
        if not templates["default"].strip():
            raise ModelError(f"{path} is empty; restore it or delete it")
    keys: dict[str, Any] = {"tokenizer.chat_template": templates.pop("default", None)}
    keys["tokenizer.chat_templates"] = list(templates) or None
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
