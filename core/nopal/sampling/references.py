"""Follow a schema's `$ref`s, and bound its nesting."""

from typing import Any
from urllib.parse import unquote

from nopal.errors import InputError

MAX_DEPTH = 100

Path = tuple[str, ...]


def pointer(reference: Any) -> Path | None:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    steps = unquote(reference).split("/")[1:]
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)


def resolve(root: Any, reference: Any) -> Any:
    """What a reference points to, or None."""
    if (path := pointer(reference)) is None:
        return None
    try:
        for step in path:
            root = root[int(step)] if isinstance(root, list) and _is_index(step) else root[step]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def _is_index(step: str) -> bool:
    return step.isdecimal() and step == str(int(step))


def check_depth(schema: Any, name: str) -> None:
    level = [schema]
    for _ in range(MAX_DEPTH + 1):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise InputError(f"{name}: the schema is nested more than {MAX_DEPTH} deep, the limit")
