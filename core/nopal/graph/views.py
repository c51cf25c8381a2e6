"""Tensors that are another's values in another arrangement. `ops` exports `view`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.checks import whole
from nopal.errors import ModelError
from nopal.files import Tensor
from nopal.files.types import F16, F32, tensor_type
from nopal.graph import shapes


def view(
    tensor: Tensor, shape: Sequence[int], *, rows: range | None = None, transposed: bool = False
) -> Tensor:
    """The tensor in another shape; then some `rows` of each matrix; then each `transposed`.

    Nothing is read until the model loads. Transposing a quantized matrix makes it F16.
    """
    name, shape = shapes.tensor(tensor).name, tuple(whole("a size", n, 1, 1 << 40) for n in shape)
    if not shape or prod(shape) != prod(tensor.shape) or shape[-1] % tensor.type.block_values:
        raise ModelError(
            f"the {tensor.type.name} tensor {name} has shape {tensor.shape}; expected {shape}"
        )
    tensor = replace(tensor, shape=shape)
    if rows is None and not transposed:
        return tensor
    *stack, count, columns = (1, *shape) if len(shape) == 1 else shape
    rows = range(count) if rows is None else rows
    if type(rows) is not range or rows.step != 1 or not 0 <= rows.start < rows.stop <= count:
        raise ModelError(f"the matrices of {name} have {count} rows, so no {rows}")
    each = (columns, len(rows)) if transposed else (len(rows), columns)
    kind = tensor_type(F16) if transposed and tensor.type != F32 else tensor.type
    tall = replace(tensor, shape=(prod(shape[:-1]), columns))
    size = prod(each) // kind.block_values * kind.block_bytes
    source: Any = _Rearranged(tall, count, rows, transposed, size)
    return Tensor(name, (*stack, *each), kind, source, 0)


@dataclass(frozen=True)
class _Rearranged:
    """Stands for a file that holds the view. `tall` has each matrix's `period` rows in turn."""

    tall: Tensor
    period: int
    rows: range
    transposed: bool
    matrix_bytes: int

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        first, skipped = divmod(offset, self.matrix_bytes)
        numbers = range(first, -(-(offset + size) // self.matrix_bytes))
        return np.concatenate([self._matrix(n) for n in numbers])[skipped : skipped + size]

    def _matrix(self, number: int) -> NDArray[np.uint8]:
        start = number * self.period
        part = self.tall.rows(start + self.rows.start, start + self.rows.stop)
        if not self.transposed:
            return part.raw()
        turned = np.ascontiguousarray(
            part.array().T, np.float32 if part.type == F32 else np.float16
        )
        return turned.reshape(-1).view(np.uint8)
