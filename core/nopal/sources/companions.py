"""The files that go with a model: its image tower, and its draft head."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from nopal.convert.folder import Progress
from nopal.imports import importing
from nopal.sources import cache
from nopal.sources.names import Name, parse

TOWER = re.compile(r"mmproj", re.IGNORECASE)
HEAD = re.compile(r"^mtp[-_.]", re.IGNORECASE)
_IN_HUB_CACHE = re.compile(r"(.*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40}))/(.+)")
# Of a tower's types, the most exact that is not slow. Of a head's, the quickest.
_ORDER = {TOWER: ("F16", "BF16", "Q8_0", "F32"), HEAD: ("Q4", "Q8_0", "F16")}


def mmproj(model: Path, progress: Progress | None = None) -> Path | None:
    """The model's tower, which is downloaded or converted now if need be."""
    if found := local(model, TOWER):
        return found
    with importing:
        from nopal.sources import remote
    if place := _IN_HUB_CACHE.fullmatch(model.as_posix()):
        name = Name(f"{place[2]}/{place[3]}", revision=place[4])
        return remote.fetch_tower(name, place[5], progress)
    if (source := cache.source_of(model)) is None:
        return None
    if not Path(source).is_absolute() and (repo := parse(source)):
        return remote.convert_tower(repo, model, progress)
    return cache.converted_tower(model, Path(source), progress)


def has_source(model: Path) -> bool:
    """Whether the model came from a repo or a folder, which may have more for it."""
    return bool(_IN_HUB_CACHE.fullmatch(model.as_posix()) or cache.source_of(model))


def draft_head(model: Path) -> Path | None:
    """The model's head, if that is a file of its own and is here."""
    return local(model, HEAD)


def local(model: Path, kind: re.Pattern[str]) -> Path | None:
    if place := _IN_HUB_CACHE.fullmatch(model.as_posix()):
        top = Path(place[1])
        files = [file.relative_to(top).as_posix() for file in top.rglob("*") if file.is_file()]
        found = choose(files, place[5], kind)
        return top / found if found else None
    path = model.with_name(f"{'mmproj' if kind is TOWER else 'mtp'}-{model.name}")
    return path if path.is_file() else None


def choose(files: Collection[str], model: str, kind: re.Pattern[str]) -> str | None:
    """Among a repo's files, one in the model's folder or above it, or in a folder of its kind."""
    above = PurePosixPath(model).parents

    def rank(path: PurePosixPath) -> tuple[object, ...]:
        types = [re.search(rf"(?<![A-Z]){t}", path.name.upper()) is None for t in _ORDER[kind]]
        return path.parent not in above, -len(path.parts), types, path

    paths = (path for path in map(PurePosixPath, files) if path.suffix.lower() == ".gguf")
    fitting = [
        path
        for path in paths
        if kind.search(path.name) and (path.parent in above or kind.search(f"{path.parent}-"))
    ]
    return str(min(fitting, key=rank)) if fitting else None
