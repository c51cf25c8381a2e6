"""The GGUF keys for a checkpoint's special tokens and chat templates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nopal.convert.folder import TEMPLATES, read_json, read_model_text
from nopal.convert.splitting import stages
from nopal.errors import ModelError
from nopal.hooks.conversion import Checkpoint
from nopal.text.vocabulary import WORDPIECE

Json = Mapping[str, Any]


def named_tokens(folder: Path, settings: Json) -> dict[str, str]:
    """The spellings that a chat template knows by name, such as `pad_token`."""
    given = {**read_json(folder / "special_tokens_map.json")}
    given |= {name: value for name, value in settings.items() if value is not None}
    for group in map(given.get, ("extra_special_tokens", "model_specific_special_tokens")):
        given |= group if isinstance(group, dict) else {}
    texts = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in given.items()
        if name.endswith("_token") and name.isidentifier()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str) and text}


def special_ids(
    checkpoint: Checkpoint,
    spec: Json,
    settings: Json,
    named: Mapping[str, str],
    texts: Sequence[str],
    kind: str,
) -> dict[str, Any]:
    """Keys under `tokenizer.ggml`. The tokenizer's own files know best, then the configs."""
    configs = (checkpoint.folder / name for name in ("generation_config.json", "config.json"))
    numbered = {path: read_json(path) for path in configs}
    older = named_tokens(checkpoint.folder, {})
    ids: dict[Any, int] = {text: id_ for id_, text in enumerate(texts)}
    first, last = _around(spec)
    if kind == WORDPIECE:
        first, last = first or named["cls_token"], last or named["sep_token"]

    def candidates(role: str, best: str | None = None) -> list[int]:
        found = [ids.get(t) for t in (best, named.get(f"{role}_token"), older.get(f"{role}_token"))]
        for path, file in numbered.items():
            given = file.get(f"{role}_token_id")
            listed = given if isinstance(given, list) else [given]
            found += [token_id(id_, path) for id_ in listed if id_ is not None]
        return list(dict.fromkeys(n for n in found if n is not None and 0 <= n < len(texts)))

    roles = {"unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}
    found = {key: candidates(role) for key, role in roles.items()}
    found["bos"] = candidates("bos", first)
    keys: dict[str, Any] = {f"{key}_token_id": some[0] for key, some in found.items() if some}
    # The token that is put after a text is the first, since that is the one that runtimes add.
    ends = candidates("eos", last)
    # GGUF has three keys that every runtime stops on; ids past those need the list.
    ends[1:] = sorted(ends[1:], key=lambda id_: "eom" in texts[id_])
    keys |= zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends, strict=False)
    keys["eos_token_ids"] = np.array(ends, np.int32) if len(ends) > 3 else None
    for role, usual in (("bos", first is not None or not spec), ("eos", last is not None)):
        add = settings.get(f"add_{role}_token")
        add = add if isinstance(add, bool) else usual
        keys[f"add_{role}_token"] = add and f"{role}_token_id" in keys
    return keys


def token_id(value: object, path: Path) -> int:
    if type(value) is not int:
        raise ModelError(f"{path}: the token id {value!r:.40} is not an integer")
    return value


def _around(spec: Json) -> tuple[str | None, str | None]:
    """The tokens that the post-processor puts before and after a text."""
    for stage in stages(spec.get("post_processor")):
        match stage:
            case {"type": "TemplateProcessing", "single": [*items]} if items:
                first, last = (items[n].get("SpecialToken", {}).get("id") for n in (0, -1))
                return first, last
            case {"cls": [str(first), _], "sep": [str(last), _]}:
                return first, last
    return None, None


def chat_templates(folder: Path, settings: Json) -> dict[str, Any]:
    """`tokenizer.chat_template`, and any others by name."""
    given = (read_json(folder / "chat_template.json") or settings).get("chat_template") or []
    if isinstance(given, str):
        given = [{"name": "default", "template": given}]
    templates = {str(entry["name"]): str(entry["template"]) for entry in given}
    for path in sorted(folder.glob(f"{TEMPLATES}/*.jinja")):
        templates[path.stem] = read_model_text(path)
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_model_text(path)
        if not templates["default"].strip():
            raise ModelError(f"{path} is empty; restore it or delete it")
    keys: dict[str, Any] = {"tokenizer.chat_template": templates.pop("default", None)}
    keys["tokenizer.chat_templates"] = list(templates) or None
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
