"""A model's weights in memory: one copy, with the matrices packed for the kernels."""

import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from nopal.engine.memory import allocate, size_text
from nopal.engine.native import ffi, floats, lib
from nopal.errors import NopalError, NopalWarning, OutOfMemoryError
from nopal.files import Tensor
from nopal.files.types import F16
from nopal.graph import values
from nopal.graph.values import Value

_PIECE = 256 << 10  # bytes read at a time, so that they are still in cache when they are packed
_STRETCH = 16 << 20  # bytes that one thread takes on, so that two never fault in the same page
_MOST_READERS = 8


def kernel_type(tensor: Tensor) -> int:
    """The type that a matrix is held in: its own, or F16 if that has no kernel."""
    has_kernel = lib.np_panel_bytes(tensor.type, tensor.shape[1])
    return int(tensor.type if has_kernel else F16)


def packed_bytes(tensor: Tensor) -> int:
    panels = -(-tensor.shape[0] // lib.NP_PANEL)
    return int(panels * lib.np_panel_bytes(kernel_type(tensor), tensor.shape[1]))


class Weights:
    """Reads every tensor that the values use. The file is not needed afterwards."""

    def __init__(self, graph: Iterable[Value], threads: int) -> None:
        self._offsets: dict[Tensor, int] = {}
        self._vectors: dict[Tensor, Any] = {}
        self.nbytes = 0
        for value in graph:
            if (
                isinstance(value, values.Linear | values.Embed)
                and value.weight not in self._offsets
            ):
                self._offsets[value.weight] = self.nbytes
                self.nbytes += packed_bytes(value.weight)
            if isinstance(value, values.Linear) and value.bias is not None:
                self._vectors[value.bias] = floats(value.bias.array())
            if isinstance(value, values.RmsNorm):
                self._vectors[value.weight] = floats(value.weight.array())
        self.memory = allocate(self.nbytes, "holding the weights")
        # If this is interrupted, a reader may still be writing, so only its reference frees it.
        self._pack_all(min(threads, _MOST_READERS))
        _warn_of_expansion([t for t in self._offsets if kernel_type(t) != t.type])

    def panels(self, tensor: Tensor) -> Any:
        return self.memory + self._offsets[tensor]

    def vector(self, tensor: Tensor | None) -> Any:
        return ffi.NULL if tensor is None else self._vectors[tensor]

    def close(self) -> None:
        ffi.release(self.memory)

    def _pack_all(self, threads: int) -> None:
        work = [(t, rows) for t in self._offsets for rows in _cut(t, range(t.shape[0]), _STRETCH)]
        readers = ThreadPoolExecutor(threads, "nopal-load")
        try:
            for task in [readers.submit(self._pack, *stretch) for stretch in work]:
                task.result()
        except NopalError:
            raise
        except (MemoryError, RuntimeError) as error:  # the second is a thread that cannot start
            raise OutOfMemoryError(f"out of memory while reading the weights: {error}") from error
        finally:
            readers.shutdown(cancel_futures=True)

    def _pack(self, tensor: Tensor, stretch: range) -> None:
        kind, columns = kernel_type(tensor), tensor.shape[1]
        for rows in _cut(tensor, stretch, _PIECE):
            piece = tensor.rows(rows.start, rows.stop)
            with np.errstate(over="ignore"):
                data = piece.raw() if kind == tensor.type else piece.array().astype(np.float16)
            skipped = rows.start // lib.NP_PANEL * lib.np_panel_bytes(kind, columns)
            source = ffi.from_buffer("uint8_t[]", data)
            lib.np_pack(kind, source, len(rows), columns, self.panels(tensor) + skipped)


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
            stacklevel=2,
        )
