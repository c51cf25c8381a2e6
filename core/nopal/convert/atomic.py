"""Write a file that appears whole or not at all."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nopal import host
from nopal.errors import ModelError
from nopal.imports import importing


class AlreadyExistsError(ModelError):
    """The file is there, perhaps because another process has just finished it."""


@contextmanager
def writing(path: Path, *, replace: bool, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a hidden draft, and move it into place if the block succeeds. Writers take turns.

    The drafts that killed writers left in that folder are removed, whatever they were for.
    """
    check_writable(path, replace=replace)
    stem = _stem(path.name)
    draft = path.with_name(f"{stem}-{secrets.token_hex(4)}.part")
    try:
        remove_abandoned(path.parent)
        with _turn(path.parent, stem, wait=True):
            check_writable(path, replace=replace)
            with open(draft, "x+b", opener=partial(os.open, mode=mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_writable(path, replace=replace)
            draft.replace(path)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {host.cause(error)}") from error


@contextmanager
def appending(path: Path) -> Iterator[None]:
    """Be the one job that adds to a file, or raise TimeoutError. It may still use `writing`."""
    with _turn(path.parent, _stem(f"{path.name}/appending"), wait=False):
        yield


def _stem(name: str) -> str:
    return f".nopal-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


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


def remove_abandoned(folder: Path) -> None:
    """Delete the drafts in the folder whose writers are gone."""
    matches = (re.match(r"\.nopal-[0-9a-f]{16}", file.name) for file in folder.glob(".nopal-*"))
    for stem in {found[0] for found in matches if found}:
        with suppress(OSError), _turn(folder, stem, wait=False):  # it may be in use, or another's
            pass


@contextmanager
def _turn(folder: Path, stem: str, *, wait: bool) -> Iterator[None]:
    """Be the one writer of a file. Its drafts are deleted before and after."""
    with importing:
        from filelock import FileLock

    def tidy() -> None:
        for draft in folder.glob(f"{stem}*.part"):
            draft.unlink(missing_ok=True)

    lock = folder / f"{stem}.lock"
    with FileLock(lock, timeout=-1 if wait else 0):
        try:
            tidy()
            yield
        finally:
            tidy()
            with suppress(OSError):  # where an open file must stay, filelock deletes it
                lock.unlink()
