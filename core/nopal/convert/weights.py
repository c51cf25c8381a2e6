"""Read safetensors files a few rows at a time.

The `safetensors` package cannot give BF16 to numpy, and it maps the whole file.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.convert.folder import LFS_POINTER
from nopal.convert.native import widen
from nopal.errors import ModelError

MAX_HEADER_BYTES = 32 << 20
_MAX_INTEGERS = 1 << 16
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGE = _FLOATS | {"U8": "u1", "I64": "<u8"}


@dataclass(frozen=True)
class Weight:
    """One tensor of a checkpoint. The dtype MXFP4 stands for a pair of U8 tensors."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    path: Path
    offset: int
    pair: "tuple[Weight, Weight] | None" = None  # MXFP4's blocks and scales, a row for a row

    @property
    def readable(self) -> bool:
        return self.dtype in _FLOATS or self.pair is not None

    def check_readable(self) -> None:
        if not self.readable:
            raise ModelError(
                f"{self.path}: {self.name} has type {self.dtype}; convert a checkpoint whose "
                "weights are F32, F16 or BF16"
            )
        if 0 in self.shape:
            raise ModelError(f"{self.path}: {self.name} has the shape {self.shape}")

    def integers(self) -> NDArray[np.uint64]:
        if self.dtype != "I64" or len(self.shape) != 1 or not 0 < self.shape[0] <= _MAX_INTEGERS:
            raise ModelError(
                f"{self.path}: {self.name} is {self.dtype} of shape {self.shape}; expected 1 to "
                f"{_MAX_INTEGERS} I64 values"
            )
        return self.rows(0, self.shape[0])

    def reshaped(self, *shape: int) -> "Weight":
        return replace(self, shape=shape)

    def matrices(self) -> Iterator["Weight"]:
        """Each matrix of a stack. A matrix or a vector gives itself."""
        each = self.shape[-2:]
        if self.pair:
            for pair in zip(self.pair[0].matrices(), self.pair[1].matrices(), strict=True):
                yield replace(self, shape=each, pair=pair)
            return
        size = prod(each) * np.dtype(_STORAGE[self.dtype]).itemsize
        for index in range(prod(self.shape[:-2])):
            yield replace(self, shape=each, offset=self.offset + index * size)

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Floats come as float32, and the rows of an MXFP4 matrix as GGUF's blocks."""
        if self.pair:
            return _gguf_blocks(*(half.rows(start, stop) for half in self.pair))
        stored = np.empty((min(stop, self.shape[0]) - start, *self.shape[1:]), _STORAGE[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * prod(self.shape[1:]) * stored.itemsize)
                count = file.readinto(stored.data)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        if count != stored.nbytes:
            raise ModelError(f"{self.path} was cut short while it was read")
        if self.dtype in ("U8", "I64"):
            return stored
        if self.dtype == "F16":
            return widen(stored)
        if self.dtype == "BF16":  # the upper half of a float32
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        with np.errstate(over="ignore"):
            return stored.astype(np.float32, copy=False)


def read_weights(paths: Iterable[Path]) -> dict[str, Weight]:
    """The tensors of all the shards, by name. No tensor data is read."""
    weights: dict[str, Weight] = {}
    for path in paths:
        header, start, size = _header(path)
        for name, entry in header.items():
            if name in weights:
                raise ModelError(f"{name} is in both {weights[name].path} and {path}")
            if name != "__metadata__":
                weights[name] = _weight(path, name, entry, start, size)
    for name in [name for name in weights if name.endswith("_blocks")]:
        scales = weights.get(name.removesuffix("_blocks") + "_scales")
        if scales and len(scales.shape) > 1 and scales.dtype == weights[name].dtype == "U8":
            weights[name] = _mxfp4(weights[name], weights.pop(scales.name))
    return weights


def _mxfp4(blocks: Weight, scales: Weight) -> Weight:
    if blocks.shape != (*scales.shape, 16):
        raise ModelError(f"{blocks.path}: {blocks.name} needs 16 bytes for each of {scales.name}")
    *leading, count = scales.shape
    pair = (blocks.reshaped(*leading, count * 16), scales)
    return replace(blocks, shape=(*leading, count * 32), dtype="MXFP4", pair=pair)


def _gguf_blocks(blocks: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A checkpoint's byte holds values 2i and 2i + 1, and GGUF's holds i and i + 16."""
    blocks = blocks.reshape(*scales.shape, 16)
    first, second = blocks[..., :8], blocks[..., 8:]
    out = np.empty((*scales.shape, 17), np.uint8)
    out[..., 0] = scales
    out[..., 1::2] = first & 15 | second << 4
    out[..., 2::2] = first >> 4 | second & 240
    return out.reshape(len(out), -1)


def _header(path: Path) -> tuple[dict[str, Any], int, int]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            file.seek(0)
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length <= MAX_HEADER_BYTES else None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ModelError(f"{path} is cut short or is not a safetensors file; download it again")
    return header, 8 + length, size


def _weight(path: Path, name: str, entry: Any, start: int, size: int) -> Weight:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(end)]} if (
            len(shape) <= 8 and all(type(n) is int and n >= 0 for n in (*shape, first))
        ):
            if start + end > size:
                raise ModelError(f"{path} is cut short, inside {name}; download it again")
            storage = _STORAGE.get(dtype)
            if storage is None or prod(shape) * np.dtype(storage).itemsize == end - first:
                return Weight(name, tuple(shape) or (1,), dtype, path, start + first)
    raise ModelError(f"{path} is corrupt: its entry for {name} is not valid")
