"""JSON that is written a block at a time, so that a large response is never built whole."""

import json
from collections.abc import Iterator
from typing import Any

BLOCK = 1 << 16
Json = dict[str, Any]

# ASCII only, since a message may quote half of a surrogate pair that a client sent.
_dumps = json.JSONEncoder(separators=(",", ":")).encode


def blocks(body: Json, before: str = "", after: str = "") -> Iterator[tuple[bytes, bool]]:
    """Each block, and whether more follow.

    An iterator stands for a long array. It may be in a dict or another iterator, but not in a list.
    """
    parts, size = [before], 0
    for part in _parts(body):
        if size >= BLOCK:
            yield "".join(parts).encode(), True
            parts, size = [], 0
        parts.append(part)
        size += len(part)
    yield "".join([*parts, after]).encode(), False


def whole(body: Json) -> bytes:
    return b"".join(block for block, _ in blocks(body))


def _parts(value: Any) -> Iterator[str]:
    if isinstance(value, Iterator):
        yield "["
        for place, item in enumerate(value):
            yield "," * bool(place)
            yield from _parts(item)
        yield "]"
    elif _holds_iterator(value):
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{_dumps(key)}:"
            yield from _parts(item)
        yield "}"
    else:
        yield _dumps(value)


def _holds_iterator(value: Any) -> bool:
    return isinstance(value, dict) and any(
        isinstance(item, Iterator) or _holds_iterator(item) for item in value.values()
    )
