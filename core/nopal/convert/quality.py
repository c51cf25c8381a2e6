"""How far the stored tensors are from their sources."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Energy(NamedTuple):
    """Sums of squares: of the source, of the values as stored, and of their difference."""

    signal: float = 0.0
    stored: float = 0.0
    noise: float = 0.0

    @classmethod
    def between(cls, source: NDArray[np.float32], stored: NDArray[np.float32]) -> "Energy":
        return cls(_energy(source), _energy(stored), _energy(source - stored))


@dataclass
class Quality:
    """The error of one tensor, summed as its rows are written."""

    name: str
    type: str
    raised: bool = False  # whether the SNR floor put it above the type that was asked for
    count: int = 0
    signal: float = 0.0
    stored: float = 0.0
    noise: float = 0.0

    def add(self, count: int, energy: Energy) -> None:
        self.count += count
        self.signal += energy.signal
        self.stored += energy.stored
        self.noise += energy.noise

    @property
    def mse(self) -> float:
        return self.noise / self.count

    @property
    def snr(self) -> float:
        """In dB: infinite for an exact copy, and minus infinity if the type overflowed."""
        if not math.isfinite(self.noise):
            return -math.inf
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf

    @property
    def cosine(self) -> float:
        if not self.noise or not self.stored:
            return 0.0 if self.noise else 1.0
        return (self.signal + self.stored - self.noise) / (2 * math.sqrt(self.signal * self.stored))


@dataclass(frozen=True)
class Report:
    path: Path
    size: int
    tensors: list[Quality]


def _energy(values: NDArray[np.float32]) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))
