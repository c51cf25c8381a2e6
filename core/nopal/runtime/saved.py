"""A session's file. docs/sessions.md gives the format, which every later release must read."""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nopal.convert.atomic import writing
from nopal.engine import sequence as sequences
from nopal.engine import snapshots
from nopal.engine.spans import Span
from nopal.errors import ContextError, InputError, OutOfMemoryError
from nopal.runtime.base import Foundation

MAGIC = b"NOPALSES"
VERSION, WITH_IMAGES = 1, 2
_START = struct.Struct("<8sIQI")  # the magic, the version, and the header's length and CRC-32
_MAX_HEADER = 1 << 30

Replies = Mapping[str, Sequence[int]]


def save(where: object, base: Foundation, sequence: sequences.Sequence, replies: Replies) -> None:
    engine, model = base.engine, base.identity
    path = Path(os.path.realpath(_path(where)))  # a symbolic link stays one
    _check_replaceable(path)
    snapshot = engine.scheduler.call(lambda: snapshots.take(sequence))
    tiles = {p: n for n, p in enumerate(dict.fromkeys(span.patches for span in snapshot.spans))}
    header = {
        "model": model.digest,
        "model_name": model.name,
        "tokens": snapshot.tokens,
        "replies": [[text, list(ids)] for text, ids in replies.items()],
        "cache_key": snapshots.key(engine, sequence),
        "cached": snapshot.cached,
        "parts": [tile.pixels.nbytes for tile in tiles] + [page.size for page in snapshot.pages],
    }
    if tiles:
        header["tiles"] = [[*tile.pixels.shape[:2], f"{tile.digest:x}"] for tile in tiles]
        header["spans"] = [[s.start, s.stop, tiles[s.patches], s.first] for s in snapshot.spans]
    text = json.dumps(header, separators=(",", ":")).encode()
    with writing(path, replace=True, mode=0o600) as file:
        version = WITH_IMAGES if tiles else VERSION
        file.write(_START.pack(MAGIC, version, len(text), zlib.crc32(text)) + text)
        pixels = (tile.pixels.data for tile in tiles)
        for data in chain(pixels, snapshots.contents(engine, snapshot, sequence.program)):
            file.write(data)
            file.write(struct.pack("<I", zlib.crc32(data)))
        _check_replaceable(path)


def load(where: object, base: Foundation, sequence: sequences.Sequence) -> Replies:
    """Fill an empty sequence. A cache that was computed in another way is left to compute again."""
    path, engine, model = _path(where), base.engine, base.identity
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a device, not a saved session")
        with path.open("rb") as file:
            header = _header(file, path)
            if header["model"] != model.digest:
                raise InputError(
                    f"{path} is a session of another model: it was saved with "
                    f"{header['model_name']!r}, whose weights differ from those of {model.name!r}"
                )
            replies, tokens = dict(header["replies"]), header["tokens"]
            vocab = engine.network.config.vocab
            for ids in (tokens, *replies.values()):
                if type(ids) is not list or not all(type(t) is int and 0 <= t < vocab for t in ids):
                    raise ValueError("its tokens are not this model's")
            if len(tokens) > engine.context:
                raise ContextError(len(tokens), engine.context)
            usable = header["cache_key"] == snapshots.key(engine, sequence)
            parts = _parts(file, header["parts"])
            spans, same_tower = _spans(header, parts, base, f"part of {path}")
            engine.scheduler.call(lambda: sequence.become(tokens, 0, spans))
            snapshots.restore(
                engine, sequence, header["cached"] if usable and same_tower else 0, parts
            )
            for _ in parts:  # damage is reported whether or not the cache is used
                pass
            return replies
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (InputError, OutOfMemoryError):
        raise
    except MemoryError:
        raise OutOfMemoryError(f"there is too little memory to load {path}") from None
    except (ValueError, KeyError, TypeError, RecursionError, struct.error) as error:
        raise InputError(f"the saved session {path} is damaged: {error}") from None


def _spans(
    header: dict[str, Any], parts: Iterator[bytes], base: Foundation, where: str
) -> tuple[list[Span], bool]:
    """Its images, and whether this model's tower is the one that saw them."""
    tiles, spans, same, end = [], [], True, 0
    for height, width, digest in header.get("tiles", ()):
        pixels = np.frombuffer(next(parts, b""), np.uint8).reshape(height, width, 3)
        tiles.append(base.sight.tower(where).patches(pixels))
        same &= f"{tiles[-1].digest:x}" == digest
    for start, stop, number, first in header.get("spans", ()):
        if not (
            {*map(type, (start, stop, number, first))} == {int}
            and end <= start < stop <= len(header["tokens"])
            and 0 <= number < len(tiles)
            and 0 <= first <= tiles[number].count - (stop - start)
        ):
            raise ValueError("its images do not fit its tokens")
        spans.append(Span(start, end := stop, tiles[number], first))
    return spans, same


def _path(where: object) -> Path:
    if not isinstance(where, str | os.PathLike) or "\0" in os.fspath(where):
        raise InputError(f"a session's file is given by its path, not {where!r}")
    return Path(where)


def _check_replaceable(path: Path) -> None:
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)) not in (b"", MAGIC):
                    raise InputError(
                        f"{path} exists and is not a saved session; choose another name"
                    )
    except OSError as error:
        raise InputError(f"cannot tell whether {path} is a session: {error.strerror}") from error


def _header(file: BinaryIO, path: Path) -> dict[str, Any]:
    start = file.read(_START.size)
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise InputError(f"{path} is not a saved session")
    _, version, length, crc = _START.unpack(_whole(start, _START.size))
    if version not in (VERSION, WITH_IMAGES):
        raise InputError(
            f"{path} has version {version} of the session format, and this Nopal reads up to "
            f"{WITH_IMAGES}: a later release saved it, or it is damaged"
        )
    size = os.fstat(file.fileno()).st_size
    text = _whole(file.read(min(length, size, _MAX_HEADER)), length)
    if zlib.crc32(text) != crc:
        raise ValueError("its header fails its checksum")
    header: dict[str, Any] = json.loads(text)
    if (expected := file.tell() + sum(part + 4 for part in header["parts"])) != size:
        raise ValueError(f"it has {size} bytes, and should have {expected}")
    return header


def _parts(file: BinaryIO, sizes: list[int]) -> Iterator[bytes]:
    for size in sizes:
        data = _whole(file.read(size), size)
        if struct.pack("<I", zlib.crc32(data)) != file.read(4):
            raise ValueError("its cache fails its checksum")
        yield data


def _whole(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise ValueError("it is cut short")
    return data
