"""A tensor in a GGUF file, read on demand."""

from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from nopal.errors import ModelError
from nopal.files.shard import Shard
from nopal.files.types import F32, TensorType
from nopal.imports import importing


@dataclass(frozen=True)
class Tensor:
    """A named array, or a range of its rows. `shape` is in numpy's order: (rows, columns)."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    _shard: Shard = field(repr=False)
    _offset: int = field(repr=False)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) // self.type.block_values * self.type.block_bytes

    def rows(self, start: int, stop: int) -> "Tensor":
        """A view of rows start to stop, or of those values of a vector. Nothing is read."""
        values = self.type.block_values
        row = prod(self.shape[1:])
        if not 0 <= start < stop <= self.shape[0] or start * row % values or stop * row % values:
            raise ModelError(f"{self.name} has shape {self.shape}, so no rows {start} to {stop}")
        skipped = replace(self, shape=(start, *self.shape[1:])).nbytes
        return replace(self, shape=(stop - start, *self.shape[1:]), _offset=self._offset + skipped)

    def raw(self) -> NDArray[np.uint8]:
        """The bytes as the file stores them."""
        return self._shard.read(self._offset, self.nbytes)

    def array(self) -> NDArray[np.float32]:
        """The values, dequantized."""
        if self.type == F32:
            return self.raw().view(np.float32).reshape(self.shape)
        with importing:
            from gguf import GGMLQuantizationType, quants

        kind = GGMLQuantizationType(self.type)
        try:
            with np.errstate(all="ignore"):
                values = quants.dequantize(self.raw().reshape(*self.shape[:-1], -1), kind)
        except NotImplementedError:
            raise ModelError(
                f"{self.name} has type {self.type.name}, which cannot be dequantized; "
                "use another quantization of this model"
            ) from None
        return np.ascontiguousarray(values, np.float32)
