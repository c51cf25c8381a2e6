"""The parts of a sequence whose rows come from images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nopal.engine.program import Program
from nopal.graph.values import Floats

TOKEN = np.dtype([("row", np.uintp), ("axes", np.int32, 3), ("last", np.int32)])  # np_token


@dataclass(eq=False)
class Patches:
    """What one run of a tower sees, and the `rows` that it gives, once it has run.

    `digest` stands for the tower and the pixels. The rows lie in a grid that is `columns` wide.
    """

    program: Program
    pixels: NDArray[np.uint8]
    cut: Callable[[], tuple[Floats, NDArray[Any]]]  # gives each patch's row and axes
    digest: int
    count: int
    columns: int
    rows: Floats | None = None


class Span(NamedTuple):
    """The tokens from `start` to `stop` take the patches' rows from `first` on."""

    start: int
    stop: int
    patches: Patches
    first: int = 0

    @property
    def lag(self) -> int:
        """How far positions with several axes fall behind: the image takes its longer side."""
        count, columns = self.stop - self.start, self.patches.columns
        return count - max(min(count, columns), -(-count // columns))


def overlapping(spans: Sequence[Span], start: int, stop: int) -> Iterator[Span]:
    return (span for span in spans if span.start < stop and span.stop > start)


def marked(ids: list[int], start: int, spans: Sequence[Span]) -> list[int]:
    """Change the ids from a position on, so that the tokens of different images differ."""
    for span in overlapping(spans, start, start + len(ids)):
        for at in range(max(start, span.start), min(start + len(ids), span.stop)):
            ids[at - start] = ~(span.patches.digest << 32 | span.first + at - span.start)
    return ids


def described(spans: Sequence[Span], start: int, stop: int) -> NDArray[Any]:
    """The np_token of each position."""
    tokens, at = np.zeros(stop - start, TOKEN), np.arange(start, stop)
    tokens["last"], tokens["axes"], lag = at, at[:, None], 0
    for span in overlapping(spans, 0, stop):
        if (inside := (at >= span.start) & (at < span.stop)).any():
            rows, number = span.patches.rows, at[inside] - span.start
            assert rows is not None
            tokens["row"][inside] = rows.ctypes.data + (span.first + number) * rows.strides[0]
            grid = np.column_stack([0 * number, *np.divmod(number, span.patches.columns)])
            tokens["axes"][inside], tokens["last"][inside] = span.start - lag + grid, span.stop - 1
        tokens["axes"][at >= span.stop] -= span.lag
        lag += span.lag
    return tokens
