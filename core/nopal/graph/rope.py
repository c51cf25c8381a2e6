"""Rotary position embeddings, as data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from nopal.checks import real, whole
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile
from nopal.graph.config import MAX_CONTEXT, MAX_HEAD_SIZE

Pairing = Literal["adjacent", "halves"]


@dataclass(frozen=True)
class Rope:
    """Pair i of each head turns by `position * frequencies[i]`, and grows by `magnitude`.

    A pair is values (2i, 2i + 1) when `pairing` is "adjacent", or (i, i + width / 2) when it is
    "halves" (NeoX). Values past `width` are left alone. A sequence of more than `long_after`
    tokens uses `long_frequencies`, if there are any, at every position.

    `axes` says, for each pair, what turns it within an image: 0 for the place where the image
    starts, 1 for that plus the row, or 2 for that plus the column. Text is turned alike by all.
    """

    frequencies: tuple[float, ...]
    pairing: Pairing
    magnitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0
    axes: tuple[int, ...] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("frequencies", "long_frequencies"):
            values = _doubles(getattr(self, name))
            if values.ndim != 1 or not (np.abs(values) < 1e30).all():
                raise InputError(f"RoPE {name} must be a sequence of finite numbers")
            object.__setattr__(self, name, tuple(values.tolist()))
        whole("the rotated width", self.width, 2, MAX_HEAD_SIZE)
        real("the RoPE magnitude", self.magnitude)
        whole("long_after", self.long_after, 0, MAX_CONTEXT)
        if self.pairing not in ("adjacent", "halves"):
            raise InputError(f"pairing must be 'adjacent' or 'halves', not {self.pairing!r}")
        if self.long_frequencies and len(self.long_frequencies) != len(self.frequencies):
            raise InputError("RoPE needs as many long frequencies as short ones")
        object.__setattr__(self, "axes", tuple(whole("an axis", n, 0, 2) for n in self.axes))
        if self.axes and len(self.axes) != len(self.frequencies):
            raise InputError("RoPE needs as many axes as frequencies")

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    @classmethod
    def from_base(cls, base: float, width: int, pairing: Pairing) -> Self:
        """The usual frequencies: base ** (-2i / width)."""
        real("the RoPE base", base, 1.001)
        if whole("the rotated width", width, 2, MAX_HEAD_SIZE) % 2:
            raise InputError(f"the rotated width must be even, not {width}")
        return cls(tuple(base ** -(np.arange(0, width, 2) / width)), pairing)

    @classmethod
    def from_file(
        cls, file: ModelFile, head_size: int, pairing: Pairing, *, truncate: bool = True
    ) -> Self:
        """What the standard GGUF keys describe: a base, a width, and linear or YaRN scaling.

        `truncate` is whether YaRN's range is widened to whole pairs, if the file does not say.
        """
        base = file.get("{arch}.rope.freq_base", float, 10000.0)
        width = file.get("{arch}.rope.dimension_count", int, head_size)
        whole("rope.dimension_count", width, 2, head_size)
        magnitude = file.get("{arch}.rope.scaling.attn_factor", float, 1.0)
        rope = replace(cls.from_base(base, width, pairing), magnitude=magnitude)
        kind = file.get("{arch}.rope.scaling.type", str, "linear")
        legacy = file.get("{arch}.rope.scale_linear", float, 1.0)
        factor = real("the RoPE factor", file.get("{arch}.rope.scaling.factor", float, legacy), 0)
        if kind == "longrope" and "rope_factors_long.weight" in file.tensors:
            return rope  # its factors are tensors, which the architecture applies
        if kind not in ("none", "linear", "yarn"):
            raise ModelError(
                f"{file.path} uses the RoPE scaling type {kind!r}; supported are none, linear "
                "and yarn. A plugin can add it through the `rope` hook"
            )
        if kind == "none" or factor in (0, 1):
            return rope
        real("the RoPE factor", factor, 1e-6)
        if kind == "linear":
            return rope.slowed(factor)
        truncate = file.get("{arch}.rope.scaling.yarn_truncate", bool, truncate)
        divisors, gain = _yarn(file, base, width, factor, truncate)
        return replace(rope.slowed(divisors), magnitude=magnitude * gain)

    def slowed(self, factors: float | Iterable[float]) -> Self:
        """This RoPE with its frequencies divided by one factor, or by one for each pair."""
        divisors = _doubles(factors)
        if divisors.shape not in ((), (len(self.frequencies),)) or not (divisors > 1e-20).all():
            raise InputError(f"RoPE needs one positive factor, or {len(self.frequencies)}")
        long = tuple(self.long_frequencies / divisors) if self.long_frequencies else ()
        return replace(self, frequencies=tuple(self.frequencies / divisors), long_frequencies=long)


def _doubles(values: object) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # a signalling NaN is refused later, like any other
        return np.asarray(values, np.float64)


def _yarn(
    file: ModelFile, base: float, width: int, factor: float, truncate: bool
) -> tuple[list[float], float]:
    """Each pair's divisor, and the gain: fast pairs keep their speed, slow ones are stretched."""
    trained = file.get("{arch}.context_length", int)
    trained = file.get("{arch}.rope.scaling.original_context_length", int, trained)
    whole("original_context_length", trained, 1, MAX_CONTEXT)

    def pair_that_turns(key: str, default: float) -> float:
        turns = real(key, file.get("{arch}.rope.scaling." + key, float, default), 1e-6)
        return width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(base))

    first, last = pair_that_turns("yarn_beta_fast", 32.0), pair_that_turns("yarn_beta_slow", 1.0)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    stretched = np.clip((np.arange(width // 2) - first) / max(last - first, 1e-3), 0, 1)
    growth = 0.1 * math.log(max(factor, 1))
    multiplier = file.get("{arch}.rope.scaling.yarn_log_multiplier", float, 0.0)
    gain = (1 + growth) / (1 + real("yarn_log_multiplier", multiplier, 0) * growth)
    return (1 / (1 - stretched + stretched / factor)).tolist(), gain
