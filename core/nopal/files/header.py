"""A GGUF header parser whose time and memory are bounded, whatever the file declares."""

import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nopal.errors import ModelError
from nopal.files.shard import Shard
from nopal.files.tensor import Tensor
from nopal.files.types import ARRAY, NEWER, SCALARS, STRING, TensorType, tensor_type

MAX_HEADER_BYTES = 48 << 20
MAX_KEYS = 16_384
MAX_TENSORS = 32_768
MAX_STRINGS = 1_200_000  # in all arrays together: a vocabulary and its merges
MAX_METADATA_BYTES = 100 << 20  # as Python objects, which can be many times their size on disk
MAX_NESTED_ARRAYS = 16_384
MAX_NESTING = 4
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4
MAX_EXTENT = 1 << 24
MAX_TABLE_ROWS = 1 << 30  # of a matrix, if rows are only gathered from it
MAX_ALIGNMENT = 1 << 20

_WINDOW = 256 << 10  # bytes read at a time
_MANY_STRINGS = 1024  # which repay a pass over the window
_STRING_OVERHEAD = 24  # its place in a list and then a tuple, and the allocator's rounding


@dataclass
class Totals:
    """What has been read so far. The shards of a model share one, and so share the limits."""

    header_bytes: int = 0
    memory: int = 0
    keys: int = 0
    tensors: int = 0
    strings: int = 0
    arrays: int = 0


def read_header(shard: Shard, totals: Totals) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata and the tensors of one file."""
    size = shard.size
    start = shard.read(0, min(size, 256)).tobytes()
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{shard.path} {_what_it_is(start)}")
    return _Parser(shard, size, totals).header()


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty; download it again"
    if b"GGUF".startswith(start):
        return "is cut short; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "is a saved web page, not the model; use the page's download link"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        return "is in the old GGML format; get a GGUF file of this model"
    if start[8:10] == b'{"':
        return "is a safetensors file; give the folder that holds it and its config.json"
    return f"is not a GGUF file: it starts with {start[:8]!r}"


def _short_texts(data: memoryview, most: int) -> tuple[list[str], int]:
    """Some of the strings that the data starts with, and their size, with no loop in Python.

    It stops at one that is empty, has 256 bytes or more, or holds a NUL. Until then, the only zeros
    are the last seven bytes of each length.
    """
    if most < _MANY_STRINGS:
        return [], 0
    codes = np.frombuffer(data, np.uint8)
    zeros = np.flatnonzero(codes == 0)
    zeros = zeros[: 7 * min(most, len(zeros) // 7)]
    starts = zeros[::7] - 1
    ends = starts + 8 + codes[starts]
    right = (starts == np.append(0, ends)[:-1]) & (zeros[6::7] == starts + 7)
    # The last of a run may hold a NUL, which is what ended the run.
    if (count := int(np.append(right, False).argmin()) - 1) < 1:
        return [], 0
    text = codes[: ends[count - 1]].copy()
    text[starts[:count]] = 0
    return str(text[8:].data, "utf-8", "replace").split("\0" * 8), len(text)


class _Parser:
    def __init__(self, shard: Shard, file_size: int, totals: Totals) -> None:
        self.shard = shard
        self.file_size = file_size
        self.totals = totals
        self.at = 4
        self.window = b""
        self.window_at = 0

    def header(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        version = self.scalar("<I")
        if version in (2 << 24, 3 << 24):
            raise self.error("is big-endian; get the little-endian file")
        if version not in (2, 3):
            raise self.error(f"has GGUF version {version}; versions 2 and 3 are supported")
        tensor_count, key_count, totals = self.scalar("<Q"), self.scalar("<Q"), self.totals
        totals.tensors = self.bounded(totals.tensors + tensor_count, MAX_TENSORS, "tensors")
        totals.keys = self.bounded(totals.keys + key_count, MAX_KEYS, "metadata keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.name()
            if key in metadata:
                raise self.error(f"has the key {key!r} twice")
            metadata[key] = self.value(self.scalar("<I"), depth=0)
        entries = [self.tensor_entry() for _ in range(tensor_count)]
        totals.header_bytes += self.at
        return metadata, self.place(entries, metadata.get("general.alignment", 32))

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.shard.path} {problem}")

    def bounded(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.error(f"declares {count} {what}; the limit is {limit}")
        return count

    def afford(self, memory: int) -> int:
        """The total with this much more memory, if that is allowed."""
        return self.bounded(self.totals.memory + memory, MAX_METADATA_BYTES, "bytes of metadata")

    def take(self, size: int, growth: int = 0) -> bytes:
        """The next bytes, if there is room for `growth` times as many in memory."""
        start, self.at = self.at, self.at + size
        if self.at > self.file_size:
            raise self.error(
                f"is cut short or corrupt: its header runs to byte {self.at}, but it has "
                f"{self.file_size} bytes; download it again"
            )
        self.bounded(self.totals.header_bytes + self.at, MAX_HEADER_BYTES, "bytes of header")
        if growth:
            self.afford(growth * size)
        if self.at > self.window_at + len(self.window):
            length = min(max(size, _WINDOW), self.file_size - start)
            self.window, self.window_at = self.shard.read(start, length).tobytes(), start
        return self.window[start - self.window_at : self.at - self.window_at]

    def scalar(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def name(self) -> str:
        return self.text(self.bounded(self.scalar("<Q"), MAX_NAME_BYTES, "bytes in one name"))

    def text(self, size: int) -> str:
        # One emoji makes each character four bytes wide, and the decoder copies as it widens.
        text = self.take(size, growth=7).decode(errors="replace")
        self.totals.memory = self.afford(text.__sizeof__() + _STRING_OVERHEAD)
        return text

    def value(self, kind: int, depth: int) -> Any:
        if kind in SCALARS:
            return self.scalar(SCALARS[kind])
        if kind == STRING:
            return self.text(self.scalar("<Q"))
        if kind == ARRAY:
            return self.array(self.bounded(depth + 1, MAX_NESTING, "levels of nested arrays"))
        raise self.error(f"has a metadata value of unknown type {kind}")

    def array(self, depth: int) -> Any:
        kind, count, totals = self.scalar("<I"), self.scalar("<Q"), self.totals
        if kind in SCALARS:
            data = self.take(count * struct.calcsize(SCALARS[kind]), growth=2)
            totals.memory += len(data)
            return np.frombuffer(data, SCALARS[kind])
        if kind == STRING:
            totals.strings = self.bounded(totals.strings + count, MAX_STRINGS, "strings")
            found: list[str] = []
            while len(found) < count:
                found += self.texts_in_window(count - len(found)) or [self.text(self.scalar("<Q"))]
            return tuple(found)
        if kind != ARRAY:
            raise self.error(f"has a metadata array of unknown type {kind}")
        totals.arrays = self.bounded(totals.arrays + count, MAX_NESTED_ARRAYS, "nested arrays")
        return tuple(self.value(kind, depth) for _ in range(count))

    def texts_in_window(self, most: int) -> list[str]:
        """The strings that need no more reading. Vocabularies make this the loop to keep quick."""
        data, at, length_at = self.window, self.at - self.window_at, struct.Struct("<Q").unpack_from
        end = len(data)
        found, size = _short_texts(memoryview(data)[at:], most)
        at += size
        for _ in range(most - len(found)):
            if at + 8 > end or (stop := at + 8 + length_at(data, at)[0]) > end:
                break
            found.append(data[at + 8 : stop].decode("utf-8", "replace"))
            at = stop
        self.take(self.window_at + at - self.at)
        memory = sum(map(str.__sizeof__, found)) + _STRING_OVERHEAD * len(found)
        self.totals.memory = self.afford(memory)
        return found

    def tensor_entry(self) -> tuple[str, tuple[int, ...], TensorType, int]:
        name = self.name()
        rank = self.bounded(self.scalar("<I"), MAX_DIMENSIONS, f"dimensions for {name!r}")
        shape = tuple(self.scalar("<Q") for _ in range(rank))[::-1] or (1,)
        is_table = rank == 2 and 0 < shape[0] <= MAX_TABLE_ROWS
        if not all(0 < extent <= MAX_EXTENT for extent in shape[is_table:]):
            raise self.error(f"gives {name!r} the shape {shape}; an extent is 1 to {MAX_EXTENT}")
        code = self.scalar("<I")
        try:
            kind = tensor_type(code)
        except ValueError:
            problem = f"gives {name!r} the unknown or withdrawn tensor type {code}"
            if code in NEWER:
                problem = (
                    f"gives {name!r} the tensor type {NEWER[code]} ({code}), which is not "
                    "supported; use another quantization of this model"
                )
            raise self.error(problem) from None
        if shape[-1] % kind.block_values:
            raise self.error(f"gives {name!r} rows of {shape[-1]}: not whole {kind.name} blocks")
        return name, shape, kind, self.scalar("<Q")

    def place(
        self, entries: list[tuple[str, tuple[int, ...], TensorType, int]], alignment: Any
    ) -> dict[str, Tensor]:
        """Check that each tensor has its own aligned bytes inside the file."""
        if type(alignment) is not int or alignment not in range(1, MAX_ALIGNMENT + 1):
            raise self.error(f"has a general.alignment that is not 1 to {MAX_ALIGNMENT}")
        base = -(-self.at // alignment) * alignment
        tensors: dict[str, Tensor] = {}
        spans = []
        for name, shape, kind, offset in entries:
            if name in tensors:
                raise self.error(f"has the tensor {name!r} twice")
            if offset % alignment:
                raise self.error(f"has the tensor {name!r} misaligned, at offset {offset}")
            tensors[name] = Tensor(name, shape, kind, self.shard, base + offset)
            spans.append((base + offset, base + offset + tensors[name].nbytes, name))
        spans.sort()
        for (_, end, first), (start, _, second) in pairwise(spans):
            if end > start:
                raise self.error(f"has overlapping tensors: {first!r} and {second!r}")
        if spans and spans[-1][1] > self.file_size:
            raise self.error(
                f"is cut short: its tensors need {spans[-1][1]} bytes, but it has "
                f"{self.file_size}; download it again"
            )
        return tensors
