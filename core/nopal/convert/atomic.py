"""Write a file that appears whole or not at all."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nopal.errors import ModelError


class AlreadyExistsError(ModelError):
    """The file is there, perhaps because another process has just finished it."""


def draft_of(path: Path) -> Path:
    """Where `path` is written until it is whole. The next writer reuses what a killed one left."""
    return path.with_name(f".nopal-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.part")


@contextmanager
def writing(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    """Open the draft, and move it into place if the block succeeds. Writers take turns."""
    check_writable(path, replace=replace)
    draft = draft_of(path)
    try:
        with _locked(draft) as file:
            try:
                check_writable(path, replace=replace)
                file.truncate(0)
                yield file
                file.flush()
                os.fsync(file.fileno())
                check_writable(path, replace=replace)
                draft.replace(path)
            except BaseException:
                # After the move, that name may be the next writer's draft.
                if _is_at(file, draft):
                    draft.unlink()
                raise
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Path, *, replace: bool) -> None:
    try:
        if not path.parent.is_dir():
            raise ModelError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            raise ModelError(f"cannot write {path}: it is a folder or a device; name a file")
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from error
    if os.path.lexists(path) and not replace:
        raise AlreadyExistsError(f"{path} exists; choose another name, or replace it with --force")


@contextmanager
def _locked(draft: Path) -> Iterator[BinaryIO]:
    while True:
        with os.fdopen(
            os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b"
        ) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file, draft):  # or else the writer before us moved or removed it
                try:
                    yield file
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may share the descriptor
                return


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
