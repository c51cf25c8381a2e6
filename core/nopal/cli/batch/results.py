"""The output of a batch, which is also the only record of how far it has come."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from nopal.cli import terminal
from nopal.convert.atomic import appending, writing
from nopal.errors import InputError

Result = dict[str, Any]

_ID = re.compile("batch_req_[0-9a-f]{32}")
_START = b'{"id": "batch_req_' + b"0" * 32 + b'", "custom_id": '  # of every line that we write
_DIGITS = re.compile(rb'(?<=\A\{"id": "batch_req_)[0-9a-f]{1,32}')


class Results:
    """Appends whole lines, and keeps a second job from doing so at the same time."""

    def __init__(self, path: str, source: str) -> None:
        self._path = path
        self._resumes = path != "-" and (Path(path).is_file() or not Path(path).exists())
        if self._resumes and source != "-" and Path(path).exists() and Path(path).samefile(source):
            raise InputError(f"{path} is the input; name another file for the results")
        self._lock = ExitStack()
        try:
            if self._resumes:
                self._lock.enter_context(appending(Path(path).resolve()))
            self._file: BinaryIO = (
                sys.stdout.buffer
                if path == "-"
                else Path(path).open("a+b" if self._resumes else "wb")  # noqa: SIM115
            )
        except TimeoutError:
            raise InputError(f"another job is writing {path}") from None
        except OSError as error:
            self._lock.close()
            raise InputError(f"cannot write {path}: {error.strerror}") from error

    def earlier(self) -> Iterator[Result]:
        """The results that are there. This changes nothing."""
        return (result for _, result in self._lines() if result)

    def drop(self, stale: Callable[[Result], bool]) -> None:
        """Remove these results, and the half of a line that a killed job may have left."""
        if not self._resumes:
            return
        if any(map(stale, self.earlier())):
            return self._rewrite(stale)
        last, end = b"\n", 0
        for last, _ in self._lines():
            end += len(last)
        if end < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(end)
        if not last.endswith(b"\n"):
            self._file.write(b"\n")

    def write(self, result: Result) -> None:
        self._file.write(terminal.harmless(json.dumps(result, ensure_ascii=False)).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        with self._lock:
            if self._path != "-":
                self._file.close()

    def _lines(self) -> Iterator[tuple[bytes, Result | None]]:
        """Each line with its result, which a blank one lacks. Half a last line is left out."""
        if not self._resumes:
            return
        self._file.seek(0)
        any_ours = False
        for number, line in enumerate(self._file, 1):
            value = None
            with suppress(ValueError, RecursionError):
                value = json.loads(line)
            if _is_ours(value) or not line.removeprefix(b"\xef\xbb\xbf").strip():
                any_ours = any_ours or value is not None
                yield line, value
            elif value is not None or not _is_cut(line, any_ours):
                raise InputError(
                    f"{self._path} exists, and its line {number} is not a result of nopal batch; "
                    "name another file for the results"
                )

    def _rewrite(self, stale: Callable[[Result], bool]) -> None:
        """The new file takes the old one's place, whole or not at all."""
        path = Path(self._path).resolve()
        with writing(path, replace=True, mode=0o600) as draft:
            shutil.copymode(path, draft.name)
            for line, result in self._lines():
                if result and not stale(result):
                    draft.write(line if line.endswith(b"\n") else line + b"\n")
            self._file.close()
        self._file = path.open("a+b")


def _is_ours(value: Any) -> bool:
    """OpenAI's own results look much the same, but their two ids are unrelated."""
    match value:
        case {"id": str(id), "custom_id": _, "response": {"request_id": str(request)}}:
            return bool(_ID.fullmatch(id)) and id == f"batch_{request}"
        case {"id": str(id), "custom_id": _, "error": {"code": "invalid_request"}}:
            return bool(_ID.fullmatch(id))
    return False


def _is_cut(line: bytes, after_ours: bool) -> bool:
    """Whether this is the start of a line of ours. A crash may leave zeros in place of the rest."""
    start = _DIGITS.sub(lambda digits: b"0" * len(digits[0]), line[: len(_START)].rstrip(b"\0"))
    return not line.endswith(b"\n") and _START.startswith(start) and (after_ours or bool(start))
