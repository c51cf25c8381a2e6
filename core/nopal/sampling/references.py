"""Follow a schema's `$ref`s, and refuse a chain of them that would overflow llguidance's stack."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from nopal.errors import InputError

MAX_DEPTH = 100
MAX_REFERENCE_DEPTH = 1000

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
    """Bound how deep anything can nest by following each reference at most once."""
    links: list[tuple[Path, Path | None]] = []
    plain = True  # or else any reference may lead to any other
    for path, node in _objects(schema, name):
        plain &= not path or not any(isinstance(node.get(key), str) for key in ("$id", "id"))
        if isinstance(node.get("$ref"), str):
            links.append((path, pointer(node["$ref"])))
            plain &= resolve(schema, node["$ref"]) is not None
    depth = _longest(links) if plain else sum(len(path) + 1 for path, _ in links)
    if depth > MAX_REFERENCE_DEPTH:
        raise InputError(
            f"{name}: $ref may nest the schema {depth} levels deep; "
            f"the limit is {MAX_REFERENCE_DEPTH}"
        )


def _objects(schema: Any, name: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Every object, under any keyword, since a reference may point anywhere."""
    waiting: list[tuple[Path, Any]] = [((), schema)]
    while waiting:
        path, node = waiting.pop()
        if len(path) > MAX_DEPTH:
            raise InputError(f"{name}: the schema is nested more than {MAX_DEPTH} deep, the limit")
        if isinstance(node, dict):
            yield path, node
        items = node.items() if isinstance(node, dict) else enumerate(node)
        waiting += (((*path, str(k)), v) for k, v in items if isinstance(v, dict | list))


def _longest(links: list[tuple[Path, Path | None]]) -> int:
    """The longest chain with no circle, plus each target that leads to one."""
    targets = {target for _, target in links}
    edges: dict[Any, dict[Any, int]] = {target: {} for target in targets}
    users: dict[Any, set[Path]] = {target: set() for target in targets}
    for path, target in links:
        for size in range(len(path) + 1):
            if (owner := path[:size]) in edges:
                edges[owner][target] = max(edges[owner].get(target, 0), len(path) - size + 1)
                users[target].add(owner)
    left = {target: len(onward) for target, onward in edges.items()}
    ready = [target for target, count in left.items() if not count]
    height: dict[Path, int] = {}
    for target in ready:  # it grows
        height[target] = max((height[to] + n for to, n in edges[target].items()), default=0)
        for user in users[target]:
            left[user] -= 1
            if not left[user]:
                ready.append(user)
    circling = sum(max(onward.values()) for t, onward in edges.items() if t not in height)
    return circling + max(height.values(), default=0)
