"""The output of a batch, which is also the only record of how far it has come."""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from nopal.cli import terminal
from nopal.errors import InputError


class Results:
    """Appends whole lines, and keeps a second job from doing so at the same time."""

    def __init__(self, path: str, source: str) -> None:
        self._path = path
        self._resumes = path != "-" and (Path(path).is_file() or not Path(path).exists())
        if self._resumes and source != "-" and Path(path).exists() and Path(path).samefile(source):
            raise InputError(f"{path} is the input; name another file for the results")
        try:
            self._file: BinaryIO = (
                sys.stdout.buffer
                if path == "-"
                else Path(path).open("a+b" if self._resumes else "wb")  # noqa: SIM115
            )
            if self._resumes:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"another job is writing {path}") from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

    def earlier(self) -> Iterator[dict[str, Any]]:
        """The results that are there. Half a line, which a killed job may leave, is dropped."""
        if not self._resumes:
            return
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            value = None
            with suppress(ValueError, RecursionError):
                value = json.loads(line)
            if (
                isinstance(value, dict)
                and "custom_id" in value
                and {"response", "error"} & {*value}
            ):
                yield value
            elif value is None and line.startswith((b"{", b"\0")) and not line.endswith(b"\n"):
                self._file.truncate(self._file.seek(-len(line), os.SEEK_END))
                return
            elif line.strip():
                raise InputError(
                    f"{self._path} exists, and its line {number} is not a result of a batch; name "
                    "another file for the results"
                )
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def write(self, result: dict[str, Any]) -> None:
        self._file.write(terminal.harmless(json.dumps(result, ensure_ascii=False)).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        if self._path != "-":
            self._file.close()
