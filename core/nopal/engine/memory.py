"""Memory for C, which goes back to the system as soon as it is released."""

from typing import Any

from nopal.engine.machine import available_memory
from nopal.engine.native import ffi, lib
from nopal.errors import OutOfMemoryError

_TOO_SMALL_TO_ASK = 4 << 20


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def require(size: int, purpose: str) -> None:
    """Refuse what the system would promise and then kill the process for using."""
    if size > _TOO_SMALL_TO_ASK and (free := available_memory()) is not None and size > free:
        raise OutOfMemoryError(
            f"{purpose} needs {size_text(size)} of memory, but {size_text(free)} is available"
        )


def allocate(size: int, purpose: str) -> Any:
    """Zeroed bytes between guard pages, freed by `ffi.release` or by the last reference."""
    size = max(size, 1)
    require(size, purpose)
    address = lib.np_allocate(size)
    if not address:
        raise OutOfMemoryError(f"{purpose} needs {size_text(size)}, which the system refused")
    return ffi.gc(ffi.cast("uint8_t *", address), lambda memory: lib.np_release(memory, size))
