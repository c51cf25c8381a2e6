"""Read safetensors files a few rows at a time.

The `safetensors` package cannot give BF16 to numpy, and it maps the whole file.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.convert.folder import LFS_POINTER
from nopal.errors import ModelError

MAX_HEADER_BYTES = 32 << 20
_STORAGE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Weight:
    """One tensor of a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    path: Path
    offset: int

    def check_readable(self) -> None:
        if self.dtype not in _STORAGE:
            raise ModelError(
                f"{self.path}: {self.name} has type {self.dtype}; convert a checkpoint whose "
                "weights are F32, F16 or BF16"
            )
        if not self.shape or 0 in self.shape:
            raise ModelError(f"{self.path}: {self.name} has the shape {self.shape}")

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        stored = np.empty((min(stop, self.shape[0]) - start, *self.shape[1:]), _STORAGE[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * prod(self.shape[1:]) * stored.itemsize)
                count = file.readinto(stored.data)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        if count != stored.nbytes:
            raise ModelError(f"{self.path} was cut short while it was read")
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
    return weights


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
                return Weight(name, tuple(shape), dtype, path, start + first)
    raise ModelError(f"{path} is corrupt: its entry for {name} is not valid")
