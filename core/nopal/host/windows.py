"""Windows."""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import errno
import msvcrt
import os
import time
from collections.abc import Callable
from ctypes import wintypes
from pathlib import Path

import psutil

FORKS = False

_END_OF_FILE, _DENIED, _IN_USE = 38, 5, 32
_SHARE_READ, _FOLDERS_TOO = 1, 0x02000000
_read_file = ctypes.WinDLL("kernel32", use_last_error=True).ReadFile


def at_fork(**handlers: Callable[[], object]) -> None:
    pass


def open_to_read(path: Path) -> int:
    """Keep writers out, since no time of the file is sure to show that one was at work."""
    try:
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_READ, _SHARE_READ, 0, _winapi.OPEN_EXISTING, _FOLDERS_TOO, 0
        )
    except PermissionError:  # one has it already, as when a conversion checks its result
        return os.open(path, os.O_RDONLY | os.O_BINARY)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    overlapped, count = (ctypes.c_uint64 * 4)(0, 0, offset, 0), wintypes.DWORD()
    buffer = (ctypes.c_char * min(len(into), 1 << 30)).from_buffer(into)
    handle = wintypes.HANDLE(file_for_c(descriptor))
    read = _read_file(handle, buffer, len(buffer), ctypes.byref(count), overlapped)
    if not read and (error := ctypes.get_last_error()) != _END_OF_FILE:
        raise ctypes.WinError(error)
    return count.value


def file_for_c(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def cause(error: OSError) -> str:
    if error.winerror in (_DENIED, _IN_USE):
        return "it is open in some program, as a loaded model is, or is not yours to change"
    return error.strerror or str(error)


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (
        error.errno == errno.EINVAL and not error.filename
    )


def has_input(descriptor: int, patience: float) -> bool:
    deadline = time.monotonic() + patience
    try:
        while not _winapi.PeekNamedPipe(file_for_c(descriptor))[0]:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
    except OSError:  # it is a file, or its writer has closed it
        pass
    return True


def edit_lines() -> bool:
    return True  # the console does it


def peak_ram() -> int:
    return int(psutil.Process().memory_info().peak_wset)


def cores() -> int | None:
    return int(psutil.cpu_count(logical=False) or 0) or None


def free_memory() -> int | None:
    return int(psutil.virtual_memory().available)
