"""Nopal's own cache: conversions, and which files each name stands for, and what it downloaded.

Later releases must open this layout, which docs/models.md describes. A change that an earlier
release would misread needs a new LAYOUT.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nopal import host
from nopal.convert import atomic
from nopal.convert.folder import Progress, source_files
from nopal.errors import ModelError
from nopal.imports import importing

LAYOUT = "v1"
CONVERTER = 3  # raise it when the same source should convert to something else
_OURS = re.compile(r"entry\.json|(mmproj-)?\w+-[0-9a-f]{16}\.gguf|\.nopal-.*")  # in a name's folder


@dataclass(frozen=True)
class Entry:
    """A model that is ready: a hub name or a folder's path, and its GGUF files."""

    name: str
    files: Sequence[Path]


def root() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("NOPAL_HOME") or f"{base}/nopal"
    return Path(os.path.expanduser(home)).absolute() / LAYOUT  # noqa: PTH111 (Path's can raise)


def lookup(name: str) -> Entry | None:
    return _read(_place(name) / "entry.json")


def entries() -> list[Entry]:
    found = filter(None, map(_read, root().glob("*/entry.json")))
    return sorted(found, key=lambda entry: entry.name.lower())


def remember(name: str, files: Sequence[Path]) -> None:
    """Point the name at these files, and delete the conversion that it pointed at before."""
    place = _made(name)
    listed = [file.name if file.parent == place else str(file) for file in files]
    with atomic.writing(place / "entry.json", replace=True) as record:
        record.write(json.dumps({"name": name, "files": listed}, indent=1).encode())
    for old in set(place.glob("*.gguf")) - {*files, _tower_of(files[0])}:
        with suppress(OSError):
            old.unlink()


def converted(name: str, folder: Path, type: str, progress: Progress | None) -> Path:
    """The conversion of the folder as it is now, which is made if it is not there."""
    path = _place(name) / f"{type}-{_fingerprint(folder)}.gguf"
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a folder that cannot be read)
        with importing:
            from nopal.convert.pipeline import convert_folder

        for place in root().glob("*/"):
            atomic.remove_abandoned(place)
        _made(name)
        title = folder.name if Path(name).is_absolute() else re.split("[/@:]", name)[1]
        with suppress(atomic.AlreadyExistsError):  # another process did it while we waited
            convert_folder(folder, path, type, name=title, progress=progress)
    if lookup(name) != Entry(name, [path]):
        remember(name, [path])
    return path


def source_of(model: Path) -> str | None:
    """The folder or the hub name that one of the cache's conversions was made from."""
    entry = _read(model.parent / "entry.json") if model.parent.parent == root() else None
    return entry.name if entry and model in entry.files else None


def is_conversion_of(model: Path, folder: Path) -> bool:
    with suppress(ModelError):
        return model.stem.endswith(_fingerprint(folder))
    return False


def converted_tower(model: Path, folder: Path, progress: Progress | None) -> Path | None:
    with importing:
        from nopal.convert.tower import convert_tower

    with suppress(atomic.AlreadyExistsError):  # another process did it while we waited
        if not convert_tower(folder, _tower_of(model), progress=progress):
            return None
    return _tower_of(model)


def holds(name: str) -> bool:
    """Whether anything is stored for the name, sound or not."""
    return bool(_stored(name))


def forget(name: str) -> int:
    """Delete the name's entry and conversion. Return the bytes that they had."""
    freed = 0
    for file in sorted(_stored(name), key=lambda file: file.suffix == ".json"):  # the entry last
        freed += file.lstat().st_size
        try:
            file.unlink()
        except OSError as error:
            raise ModelError(f"cannot delete {file}: {host.cause(error)}") from error
    with suppress(OSError):  # something else is in it
        _place(name).rmdir()
    return freed


def note_download(repo: str, file: Path) -> None:
    """Record that this file of the hub's cache is Nopal's to delete."""
    with suppress(OSError):  # without the record, the file is only never deleted
        _receipts(repo).mkdir(parents=True, exist_ok=True)
        receipt(repo, file).touch()


def downloads(repo: str) -> set[Path]:
    """The receipts of the repo's files."""
    return set(_receipts(repo).glob("*"))


def receipt(repo: str, file: Path) -> Path:
    """The record of one download. A file that was changed or fetched again has another."""
    stat = file.stat()
    facts = [file.resolve().name, stat.st_size, stat.st_mtime_ns]
    return _receipts(repo) / _digest(json.dumps(facts).encode())


def _tower_of(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def _receipts(repo: str) -> Path:
    return root() / "downloads" / _place(repo).name


def _stored(name: str) -> list[Path]:
    return [file for file in _place(name).glob("*") if _OURS.fullmatch(file.name)]


def _place(name: str) -> Path:
    key = name if Path(name).is_absolute() else name.lower()  # the hub ignores case
    readable = "".join(c if c.isascii() and c.isalnum() else "-" for c in key.split("/")[-1])
    return root() / f"{readable[:64]}-{_digest(os.fsencode(key))}"


def _made(name: str) -> Path:
    place = _place(name)
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot make the cache {root()}: {error.strerror}; set NOPAL_HOME to a folder that "
            "you can write to"
        ) from error
    return place


def _read(record: Path) -> Entry | None:
    """The entry, if it is sound and its files are still there."""
    with suppress(OSError, ValueError):
        match json.loads(record.read_bytes()):
            case {"name": str(name), "files": [_, *_] as listed}:
                files = [record.parent / str(file) for file in listed]
                if all(file.is_file() for file in files):
                    return Entry(name, files)
    return None


def _fingerprint(folder: Path) -> str:
    try:
        stats = [(path.name, path.stat()) for path in source_files(folder)]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
    facts = [CONVERTER, *([name, stat.st_size, stat.st_mtime_ns] for name, stat in stats)]
    return _digest(json.dumps(facts).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
