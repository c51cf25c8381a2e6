"""Checks of the values that callers pass, which refuse a bad one by name."""

import math
import numbers
from typing import Any

from nopal.errors import InputError


def whole(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        raise InputError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} must be a number, not {value!r}")
    if not -1e38 < value < 1e38:  # type: ignore[operator]
        raise InputError(f"{name} must be a finite number, not {value}")
    if not low <= float(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be {limits}, not {value}")
    return float(value)
