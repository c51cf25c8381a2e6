"""Pack the matrices that C cannot take from a file: computed ones, and types with no kernel."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from nopal.engine.native import ffi, lib
from nopal.engine.placement import kernel_type, packed_bytes, panel_bytes
from nopal.errors import NopalWarning
from nopal.files import Tensor
from nopal.sizes import size_text

_PIECE = 256 << 10  # bytes that are read at a time


def pack(tensor: Tensor, places: Any) -> None:
    """Fill the place of each of the tensor's matrices."""
    *stack, rows, columns = tensor.shape
    kind, tall = kernel_type(tensor), replace(tensor, shape=(prod(stack) * rows, columns))
    step = lib.NP_PANEL * max(1, _PIECE // panel_bytes(tensor))
    for matrix in range(prod(stack)):
        for first in range(0, rows, step):
            piece = tall.rows(matrix * rows + first, matrix * rows + min(rows, first + step))
            with np.errstate(over="ignore"):
                data = piece.raw() if kind == tensor.type else piece.array().astype(np.float16)
            place = places[matrix] + first // lib.NP_PANEL * panel_bytes(tensor)
            lib.np_pack(kind, ffi.from_buffer("uint8_t[]", data), *piece.shape, place)


def warn(matrices: Iterable[Tensor]) -> None:
    if tensors := [tensor for tensor in matrices if kernel_type(tensor) != tensor.type]:
        types = ", ".join(sorted({tensor.type.name for tensor in tensors}))
        before, after = sum(t.nbytes for t in tensors), sum(map(packed_bytes, tensors))
        warnings.warn(
            f"there is no kernel for {types}, so {len(tensors)} tensors were expanded to F16: "
            f"{size_text(after)} instead of {size_text(before)}, and that much slower to decode",
            NopalWarning,
            stacklevel=4,
        )
