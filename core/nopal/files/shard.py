"""One open file of a model, which notices if it is written to."""

import io
import os
import stat
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nopal import host
from nopal.errors import ModelError


class _File(io.FileIO):
    # No warning, and no Python code in which a KeyboardInterrupt would be lost.
    __del__ = io.FileIO.close


class Shard:
    """It is read with pread, not mapped, so a file that shrinks gives an error and no SIGBUS."""

    def __init__(self, path: Path, descriptor: int, opened: os.stat_result) -> None:
        self.path = path
        self.size = opened.st_size
        self.modified = opened.st_mtime_ns
        self._file = _File(descriptor)
        self._seen = opened

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            descriptor = host.open_to_read(path)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot open {path}: {getattr(error, 'strerror', error)}") from error
        if not stat.S_ISREG((opened := os.fstat(descriptor)).st_mode):
            os.close(descriptor)
            what = "a folder" if stat.S_ISDIR(opened.st_mode) else "a pipe or device"
            raise ModelError(f"{path} is {what}, not a GGUF file")
        return cls(path, descriptor, opened)

    @property
    def descriptor(self) -> int:
        if self._file.closed:
            raise ModelError(f"{self.path} has been closed")
        return self._file.fileno()

    def duplicate(self) -> "Shard":
        """One that stays open when this is closed."""
        try:
            return Shard(self.path, os.dup(self.descriptor), self._seen)
        except OSError as error:
            raise ModelError(f"cannot open {self.path}: {error.strerror}") from error

    def close(self) -> None:
        self._file.close()

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            try:
                count = host.read_at(self.descriptor, data[done:].data, offset + done)
            except OSError as error:
                raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
            if count == 0:
                raise self._error("was cut short")
            done += count
        self.check()
        return data

    def check(self) -> None:
        """Raise unless all that has been read so far is what the file held when it was opened.

        A write sets the file's times before its bytes can be read, so this is called after a read.
        """
        try:
            seen, now = self._seen, os.fstat(self.descriptor)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        if now.st_size < self.size:
            raise self._error("was cut short")
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
            raise self._error("was changed")
        if now.st_ctime_ns != seen.st_ctime_ns:
            # A writer can put the time of modification back, but not this one. Deleting, linking,
            # renaming and chmod set it too, and do no harm.
            if _attributes(now) == _attributes(seen) and self._is_at_its_path(now):
                raise self._error("was changed")
            self._seen = now

    def _is_at_its_path(self, now: os.stat_result) -> bool:
        try:
            return os.path.samestat(self.path.stat(), now)
        except OSError:
            return False

    def _error(self, what: str) -> ModelError:
        return ModelError(f"{self.path} {what} while it was open; load the model again")


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
