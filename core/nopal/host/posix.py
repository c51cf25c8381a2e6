"""Linux and macOS."""

import os
import resource
import select
import sys
from contextlib import suppress
from pathlib import Path

FORKS = True
at_fork = os.register_at_fork


def open_to_read(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [into], offset)


def file_for_c(descriptor: int) -> int:
    return descriptor


def cause(error: OSError) -> str:
    """Why a file could not be written, replaced or deleted."""
    return error.strerror or str(error)


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def has_input(descriptor: int, patience: float) -> bool:
    """Whether a read would return within these seconds."""
    return bool(select.select([descriptor], [], [], patience)[0])


def edit_lines() -> bool:
    """Let `input` edit and recall lines. Return whether it can."""
    try:
        import readline
    except ImportError:
        return False
    if "libedit" not in (readline.__doc__ or ""):
        # A paste of several lines is one message, and 8-bit text is text under LC_ALL=C too.
        for setting in ("enable-bracketed-paste on", "convert-meta off", "output-meta on"):
            readline.parse_and_bind(f"set {setting}")
    return True


def peak_ram() -> int:
    """The most bytes that this process has had in memory."""
    with suppress(OSError):  # on Linux, getrusage also counts the process that started this one
        for line in Path("/proc/self/status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cores() -> int | None:
    """The physical ones, unless engine/system.py knows better."""
    return None


def free_memory() -> int | None:
    """In bytes, likewise."""
    return None
