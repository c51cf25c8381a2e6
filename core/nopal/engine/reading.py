"""Choose how each type of weight is read, by timing a model's first steps.

No one way is best on every processor, and none changes a bit of a result. In a trial step, the
layers take the ways in turn, so that all of them meet the same noise.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from nopal.engine.lowering import Fused
from nopal.engine.native import lib
from nopal.errors import InputError


class Reading(NamedTuple):
    """An np_reading."""

    streams: int
    near: int
    far: int

    def __str__(self) -> str:
        return f"{self.streams},{self.near},{self.far}"


READINGS = (
    Reading(1, 2048, 0),
    Reading(1, 0, 49152),
    Reading(2, 512, 0),
    Reading(2, 0, 8192),
    Reading(2, 0, 0),
    Reading(4, 256, 0),
)
SIZES = ("one token", "a few tokens")


def fixed_reading() -> Reading | None:
    if not (text := os.environ.get("NOPAL_READ")):
        return None
    if not (found := re.fullmatch(r"\s*([124])\s*,\s*(\d{1,6})\s*,\s*(\d{1,6})\s*", text)):
        raise InputError(
            f"NOPAL_READ is {text!r}; give 1, 2 or 4 streams, and the bytes to prefetch ahead into "
            f"the first and the second cache, such as {READINGS[1]}"
        )
    return Reading(*map(int, found.groups()))


class ReadingTrial:
    """Sets the readings of a program's products. `choices` is by size of step, and then by type."""

    def __init__(self, stages: Sequence[Fused], ops: Any) -> None:
        self._ops = ops
        self._by_type: dict[str, list[int]] = defaultdict(list)
        for index, stage in enumerate(stages):
            if stage.matrices:
                largest = max((m.weight for m in stage.matrices), key=lambda weight: weight.nbytes)
                self._by_type[largest.type.name].append(index)
        self._trials: list[list[list[float]]] = [[], []]
        self.choices: list[dict[str, Reading]] = [{}, {}]
        fixed = fixed_reading()
        self.fix(fixed or READINGS[0])
        if not fixed:
            self.choices = [{}, {}]

    def fix(self, reading: Reading) -> None:
        for size in range(len(SIZES)):
            self._use(size, dict.fromkeys(self._by_type, reading))

    def try_next(self, tokens: int) -> bool:
        """Prepare for a step in which every token is wanted. Return whether to `record` it."""
        size = int(tokens > 1)
        if tokens > lib.NP_FEW or self.choices[size] or not self._by_type:
            return False
        for indices in self._by_type.values():
            for turn, index in enumerate(indices, len(self._trials[size])):
                self._ops[index].linear.readings[size] = READINGS[turn % len(READINGS)]
        return True

    def record(self, tokens: int, seconds: Sequence[float]) -> None:
        size, total = int(tokens > 1), sum(seconds) or 1
        self._trials[size].append([each / total for each in seconds])
        if len(self._trials[size]) >= len(READINGS):
            best = {name: self._best(size, indices) for name, indices in self._by_type.items()}
            self._use(size, best)

    def _best(self, size: int, indices: list[int]) -> Reading:
        """By now each stage has been read in each way once, so it is compared with itself."""
        ratios: dict[Reading, list[float]] = defaultdict(list)
        for place, index in enumerate(indices):
            shares = [trial[index] for trial in self._trials[size]]
            for turn, share in enumerate(shares, place):
                ratios[READINGS[turn % len(READINGS)]].append(share / (fmean(shares) or 1))
        return min(READINGS, key=lambda reading: median(ratios[reading]))

    def _use(self, size: int, readings: dict[str, Reading]) -> None:
        for name, indices in self._by_type.items():
            for index in indices:
                self._ops[index].linear.readings[size] = readings[name]
        self.choices[size] = readings
