"""Memory for C, which goes back to the system as soon as it is released."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.engine import system
from nopal.engine.native import ffi, lib
from nopal.errors import OutOfMemoryError
from nopal.sizes import size_text

_TOO_SMALL_TO_ASK = 4 << 20

# Each gives bytes that are allocated and will be touched, which the system still counts as free.
promises: list[Callable[[], int]] = []


def available() -> int | None:
    free = system.available_memory()
    return None if free is None else max(0, free - sum(promised() for promised in promises))


def require(size: int, purpose: str) -> None:
    """Refuse what the system would promise and then kill the process for using."""
    if size > _TOO_SMALL_TO_ASK and (free := available()) is not None and size > free:
        raise refusal(size, free, purpose)


def refusal(size: int, free: float, purpose: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{purpose} needs {size_text(size)} of memory, but {size_text(max(free, 0))} is available"
    )


def allocate(size: int, purpose: str) -> Any:
    """Zeroed bytes between guard pages, freed by `ffi.release` or by the last reference."""
    size = max(size, 1)
    address = lib.np_allocate(size)
    if not address:
        raise OutOfMemoryError(f"{purpose} needs {size_text(size)}, which the system refused")
    # The finalizer runs no Python, in which a KeyboardInterrupt would be lost.
    return ffi.gc(ffi.cast("uint8_t *", address), partial(lib.np_release, size))


def as_array(memory: Any, size: int) -> NDArray[np.uint8]:
    """A view that keeps the memory alive."""
    return np.frombuffer(ffi.buffer(memory, size), np.uint8)
