"""A model's weights in memory: one copy, with the matrices packed for the kernels."""

import warnings
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from nopal.engine.memory import allocate, require
from nopal.engine.native import ffi, lib
from nopal.errors import NopalError, NopalWarning, OutOfMemoryError
from nopal.files import Tensor
from nopal.files.types import F16
from nopal.graph.values import Floats, Value
from nopal.sizes import size_text

_PIECE = 256 << 10  # bytes that are expanded at a time
_STRETCH = 16 << 20  # bytes that one thread takes on, so that two never fault in the same page
_MOST_READERS = 8


def kernel_type(tensor: Tensor) -> int:
    """The type that a matrix is held in: its own, or F16 if that has no kernel."""
    has_kernel = lib.np_panel_bytes(tensor.type, tensor.shape[-1])
    return int(tensor.type if has_kernel else F16)


def packed_bytes(tensor: Tensor) -> int:
    """In a stack, each matrix starts a panel."""
    *stack, rows, columns = tensor.shape
    return int(
        prod(stack) * -(-rows // lib.NP_PANEL) * lib.np_panel_bytes(kernel_type(tensor), columns)
    )


class Weights:
    """Holds every tensor that the values use. After `reading`, the file is not needed."""

    def __init__(self, graph: Iterable[Value]) -> None:
        self._offsets: dict[Tensor, int] = {}
        self.vectors: dict[Tensor, Floats] = {}
        self.nbytes = 0
        self._checksum: int | None = None
        for value in graph:
            self.vectors |= {tensor: tensor.array() for tensor in value.vectors}
            for tensor in value.matrices:
                if tensor not in self._offsets:
                    self._offsets[tensor] = self.nbytes
                    self.nbytes += -(-packed_bytes(tensor) // 64) * 64
        self.numbers = {tensor: number for number, tensor in enumerate(self._offsets)}
        require(self.nbytes, purpose := "holding the weights")
        self.memory = allocate(self.nbytes, purpose)

    def panels(self, tensor: Tensor) -> Any:
        return self.memory + self._offsets[tensor]

    def matrix(self, tensor: Tensor) -> dict[str, Any]:
        """The fields of an np_matrix that describe its weights."""
        return {
            "panels": self.panels(tensor),
            "type": kernel_type(tensor),
            "rows": tensor.shape[-2],
            "number": self.numbers[tensor],
        }

    def after_step(self) -> None:
        """Call this before anything that a step has computed is used or published."""

    def checksum(self) -> int:
        if self._checksum is None:
            checksum = zlib.crc32(ffi.buffer(self.memory, self.nbytes))
            for vector in self.vectors.values():
                checksum = zlib.crc32(vector.data, checksum)
            self._checksum = checksum
        return self._checksum

    def close(self) -> None:
        ffi.release(self.memory)

    @contextmanager
    def reading(self, threads: int) -> Iterator[None]:
        """Read and pack the matrices on other threads during the block, and wait at its end."""
        work = [
            (matrix, rows, self.panels(tensor) + number * packed_bytes(matrix))
            for tensor in self._offsets
            for number, matrix in enumerate(_matrices(tensor))
            for rows in _cut(matrix, range(matrix.shape[0]), _STRETCH)
        ]
        readers = ThreadPoolExecutor(min(threads, _MOST_READERS), "nopal-load")
        try:
            with _short_of_memory():
                tasks = [readers.submit(self._pack, *stretch) for stretch in work]
            yield
            with _short_of_memory():
                for task in tasks:
                    task.result()
        finally:  # after an interrupt a reader may still write, so only its reference frees it
            readers.shutdown(cancel_futures=True)
        _warn_of_expansion([t for t in self._offsets if kernel_type(t) != t.type])

    def _pack(self, tensor: Tensor, stretch: range, panels: Any) -> None:
        kind, columns = kernel_type(tensor), tensor.shape[1]
        panel_bytes, part = (
            lib.np_panel_bytes(kind, columns),
            tensor.rows(stretch.start, stretch.stop),
        )
        place = panels + stretch.start // lib.NP_PANEL * panel_bytes
        if kind == tensor.type and lib.np_load(*part._location(), kind, *part.shape, place):
            return
        # This way expands a type that has no kernel, or finds out why the file could not be read.
        for rows in _cut(tensor, stretch, _PIECE):
            piece = tensor.rows(rows.start, rows.stop)
            with np.errstate(over="ignore"):
                data = piece.raw() if kind == tensor.type else piece.array().astype(np.float16)
            skipped = rows.start // lib.NP_PANEL * panel_bytes
            source = ffi.from_buffer("uint8_t[]", data)
            lib.np_pack(kind, source, len(rows), columns, panels + skipped)


@contextmanager
def _short_of_memory() -> Iterator[None]:
    try:
        yield
    except NopalError:
        raise
    except (MemoryError, RuntimeError) as error:  # the second is a thread that cannot start
        raise OutOfMemoryError(f"out of memory while reading the weights: {error}") from error


def _matrices(tensor: Tensor) -> list[Tensor]:
    """A stack as one tall matrix if its panels allow, or else each of its matrices."""
    rows, total = tensor.shape[-2], prod(tensor.shape[:-1])
    tall = replace(tensor, shape=(total, tensor.shape[-1]))
    return (
        [tall.rows(at, at + rows) for at in range(0, total, rows)]
        if rows % lib.NP_PANEL
        else [tall]
    )


def _cut(tensor: Tensor, rows: range, size: int) -> list[range]:
    """The rows in pieces of whole panels, of about `size` bytes each."""
    step = lib.NP_PANEL * max(1, size * tensor.shape[0] // (tensor.nbytes * lib.NP_PANEL))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _warn_of_expansion(tensors: list[Tensor]) -> None:
    if tensors:
        types = ", ".join(sorted({tensor.type.name for tensor in tensors}))
        before, after = sum(t.nbytes for t in tensors), sum(map(packed_bytes, tensors))
        warnings.warn(
            f"there is no kernel for {types}, so {len(tensors)} tensors were expanded to F16: "
            f"{size_text(after)} instead of {size_text(before)}, and that much slower to decode",
            NopalWarning,
            stacklevel=4,
        )
