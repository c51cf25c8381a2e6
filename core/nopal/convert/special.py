"""The GGUF keys for a checkpoint's special tokens and chat templates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nopal.convert.folder import read_json
from nopal.convert.splitting import stages
from nopal.hooks.conversion import Checkpoint
from nopal.textfile import read_text

Json = Mapping[str, Any]


def special_ids(
    checkpoint: Checkpoint, spec: Json, settings: Json, texts: Sequence[str]
) -> dict[str, Any]:
    """Keys under `tokenizer.ggml`. The tokenizer's own files know best, then the configs."""
    named = (settings, read_json(checkpoint.folder / "special_tokens_map.json"))
    numbered = (read_json(checkpoint.folder / "generation_config.json"), checkpoint.config)
    ids: dict[Any, int] = {text: id_ for id_, text in enumerate(texts)}

    def candidates(role: str) -> list[int]:
        found: list[Any] = []
        for token in (file.get(f"{role}_token") for file in named):
            found.append(ids.get(token["content"] if isinstance(token, dict) else token))
        for given in (file.get(f"{role}_token_id") for file in numbered):
            found += given if isinstance(given, list) else [given]
        return list(dict.fromkeys(n for n in found if type(n) is int and 0 <= n < len(texts)))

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
    if (folder / "chat_template.jinja").exists():
        templates["default"] = read_text(folder / "chat_template.jinja")
    keys: dict[str, Any] = {"tokenizer.chat_template": templates.pop("default", None)}
    keys["tokenizer.chat_templates"] = list(templates) or None
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
