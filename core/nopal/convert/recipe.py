"""Make one GGUF tensor from a checkpoint's, a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.convert.weights import Weight
from nopal.errors import ModelError, PluginError
from nopal.hooks.conversion import Part

CHUNK_VALUES = 1 << 17  # few enough to stay in a core's cache
_SHORT_JUMP = 256  # rows that are quicker to read through than to seek over


@dataclass(frozen=True)
class Recipe:
    """One GGUF tensor. `source.name` is its Hugging Face name, or that of the first of `stack`.

    With `paired_head`, each head of that many rows goes through `adjacent_order`. With `joined`,
    the stack is one matrix, in pieces.
    """

    part: Part
    source: Weight
    stack: tuple[Weight, ...] = ()
    paired_head: int = 0
    transforms: tuple[Callable[[NDArray[np.float32]], NDArray[Any]], ...] = ()
    joined: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        if self.joined:
            return (sum(piece.shape[0] for piece in self.stack), *self.source.shape[1:])
        leading, (rows, *columns) = self._layout()
        if self.part.columns is not None:
            columns = [len(self._indices(self.part.columns, prod(columns)))]
        return (
            *leading,
            rows if self.part.rows is None else len(self._indices(self.part.rows, rows)),
            *columns,
        )

    def chunks(self) -> Iterator[NDArray[Any]]:
        """The converted values in runs of whole rows: float32, or blocks if the source is MXFP4."""
        shape, part = self.shape, self.part
        if self.source.pair and (
            part.transposed
            or part.flattened
            or part.shape
            or part.columns is not None
            or self.transforms
        ):
            raise PluginError(f"{self.source.name} is in MXFP4, so only its rows can be chosen")
        head = self.paired_head or 1
        run = max(CHUNK_VALUES // (shape[-1] if len(shape) > 1 else 1) // head, 1) * head
        chunks = self._chosen(run)
        if self.transforms:
            whole = self._transformed(np.concatenate(list(chunks)).reshape(shape))
            flat = whole.reshape(-1, shape[-1]) if len(shape) > 1 else whole
            chunks = (flat[at : at + run] for at in range(0, len(flat), run))
        for chunk in chunks:
            yield chunk[adjacent_order(len(chunk), head)] if self.paired_head else chunk

    def _layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape of the stack, and that of each matrix or vector in it before any choice."""
        shape = self._arranged(self.source).shape
        each = shape[-2:][::-1] if self.part.transposed else shape[-2:]
        return (*([len(self.stack)] if self.stack else []), *shape[:-2]), each

    def _arranged(self, source: Weight) -> Weight:
        if self.part.shape is not None:
            if prod(self.part.shape) != prod(source.shape) or min(self.part.shape, default=0) < 1:
                raise self._disagreement()
            return source.reshaped(*self.part.shape)
        if self.part.flattened:
            return source.reshaped(source.shape[0], prod(source.shape[1:]))
        return source

    def _disagreement(self) -> ModelError:
        return ModelError(
            f"{self.source.path}: {self.source.name} has the shape {self.source.shape}, "
            "which does not agree with config.json"
        )

    def _chosen(self, run: int) -> Iterator[NDArray[Any]]:
        if self.joined or (self.part == Part(self.part.name) and len(self.source.shape) < 3):
            for piece in self.stack or (self.source,):  # a table may have too many rows to list
                yield from (piece.rows(at, at + run) for at in range(0, piece.shape[0], run))
            return
        _, (count, *width) = self._layout()
        order = self._indices(self.part.rows, count)
        columns = self.part.columns
        for source in self.stack or (self.source,):
            for matrix in self._arranged(source).matrices():
                turned = matrix.rows(0, matrix.shape[0]).T if self.part.transposed else None
                for at in range(0, len(order), run):
                    rows = order[at : at + run]
                    chunk = _gather(matrix, rows) if turned is None else turned[rows]
                    yield chunk if columns is None else chunk[:, self._indices(columns, *width)]

    def _indices(self, choice: Any, count: int) -> NDArray[np.intp]:
        if choice is None or isinstance(choice, slice):
            found, fits = np.arange(count)[choice or slice(None)], True
        else:
            found = np.asarray(choice, np.intp)
            distinct = len(np.intersect1d(found, np.arange(count))) == len(found)
            fits = distinct and (len(found) == count or self.part.shape is not None)
        if not (len(found) and fits):
            raise self._disagreement()
        return found

    def _transformed(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        name, shape = self.part.name, values.shape
        for transform in self.transforms:
            try:
                values = np.asarray(transform(values), np.float32)
            except Exception as error:
                raise PluginError(f"the transform of {name} raised {error!r}") from error
            if values.shape != shape:
                raise PluginError(
                    f"the transform of {name} returned the shape {values.shape}; expected {shape}"
                )
        return values


def adjacent_order(rows: int, head_size: int) -> NDArray[np.intp]:
    """For each GGUF row of Q or K, the Hugging Face row: a head's two halves, interleaved."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)


def _gather(matrix: Weight, rows: NDArray[np.intp]) -> NDArray[Any]:
    jumps = np.diff(rows)
    if (jumps == 1).all():
        return matrix.rows(int(rows[0]), int(rows[-1]) + 1)
    runs = np.split(rows, np.flatnonzero(abs(jumps) > _SHORT_JUMP) + 1)
    return np.concatenate([matrix.rows(int(r.min()), int(r.max()) + 1)[r - r.min()] for r in runs])
