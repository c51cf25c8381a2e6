"""Delete what Nopal downloaded or converted for a name, and nothing else."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from nopal.errors import ModelError
from nopal.sources import cache, companions, hub
from nopal.sources.names import Name, identify, parse


@dataclass(frozen=True)
class Removal:
    """The bytes that were deleted, and the model's files that stay, each with the reason."""

    name: str
    freed: int
    kept: dict[Path, str]


def removable(model: str) -> Name | Path:
    """The name or the folder under which Nopal holds something for this model."""
    folder = Path(os.path.realpath(os.path.expanduser(model)))  # noqa: PTH111 (Path's can raise)
    if model and cache.holds(str(folder)):  # even if the folder itself is gone
        return folder
    source = identify(model)
    if isinstance(source, Path):
        raise ModelError(
            f"{source} is a path, and Nopal has no conversion of it. It removes only what it "
            "downloaded or converted, by the names that `nopal list` shows"
        )
    if cache.holds(str(source)):
        return source
    related = [
        entry.name
        for entry in cache.entries()
        if (name := parse(entry.name)) and name.repo.lower() == source.repo.lower()
    ]
    if related:
        raise ModelError(f"{source} is not downloaded; of that repo there is {', '.join(related)}")
    if not cache.downloads(source.repo):  # of an adapter, say, or for a conversion that failed
        raise ModelError(f"{source} is not downloaded; `nopal list` shows the models that are")
    return replace(source, quant=None)


def remove(source: Name | Path) -> Removal:
    entry = cache.lookup(str(source))
    freed = cache.forget(str(source))
    users: dict[Path, str] = {}
    for other in cache.entries():
        beside = (
            companions.local(other.files[0], kind) for kind in (companions.TOWER, companions.HEAD)
        )
        users |= {file.resolve(): other.name for file in (*other.files, *filter(None, beside))}
    if isinstance(source, Name):
        freed += hub.delete_downloads(source.repo, keep=users)
    kept = {
        file: f"{users[file.resolve()]} uses it"
        if file.resolve() in users
        else "Nopal has no record of downloading it"
        for file in (entry.files if entry else ())
        if file.exists()
    }
    return Removal(str(source), freed, kept)
