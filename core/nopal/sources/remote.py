"""Fetch what a name needs from a repo, and make it ready to run."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from nopal.convert.folder import (
    PREPROCESSORS,
    SETTINGS,
    TEMPLATES,
    TYPES,
    Progress,
    lack,
    module_files,
    weight_names,
)
from nopal.errors import ModelError, NopalError
from nopal.imports import importing
from nopal.sources import cache, choice, companions, hub
from nopal.sources.hub import Snapshot
from nopal.sources.names import Name

T = TypeVar("T")

_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def fetch_model(name: Name, progress: Progress | None, *, refresh: bool) -> Path:
    """With `refresh`, the hub must answer. Without, its cache will do when it does not."""

    def fetch(snapshot: Snapshot) -> list[Path] | Path:
        if _is_converted(name, snapshot):
            return _checkpoint(snapshot, progress, None)
        files = choice.choose(name, snapshot.files)
        paths = [snapshot.fetch(file, progress) for file in files]
        head = companions.choose(snapshot.files, files[0], companions.HEAD)
        if head and _has_plugin_for_head(paths[0]):
            snapshot.fetch(head, progress)
        return paths

    found = fetch(hub.latest(name)) if refresh else _online_or_cached(name, fetch)
    if isinstance(found, Path):
        return cache.converted(str(name), found, choice.type_name(name.quant or "Q8_0"), progress)
    cache.remember(str(name), found)
    return found[0]


def _has_plugin_for_head(model: Path) -> bool:
    """A head can be gigabytes, so it is fetched only if the model's own plugin describes one."""
    with importing:
        from nopal.files import ModelFile
        from nopal.hooks.manager import claimant

    with suppress(NopalError), ModelFile(model) as file:
        return (plugin := claimant(file)) is not None and hasattr(plugin.module, "draft_head")
    return False


def fetch_checkpoint(name: Name, progress: Progress | None, arch: object) -> Path:
    return _online_or_cached(name, lambda snapshot: _checkpoint(snapshot, progress, arch))


def fetch_tower(name: Name, model: str, progress: Progress | None) -> Path | None:
    """The mmproj that goes with one of the repo's files."""
    snapshot = hub.latest(name)
    file = companions.choose(snapshot.files, model, companions.TOWER)
    return snapshot.fetch(file, progress) if file else None


def convert_tower(name: Name, model: Path, progress: Progress | None) -> Path | None:
    """From the commit that the model was converted from, if that is still here."""
    for snapshot in hub.cached(name):
        if cache.is_conversion_of(model, snapshot.folder):
            return cache.converted_tower(model, snapshot.folder, progress)
    return cache.converted_tower(model, fetch_checkpoint(name, progress, None), progress)


def fetch_adapter(name: Name, progress: Progress | None) -> Path:
    def fetch(snapshot: Snapshot) -> Path:
        config, weights = _ADAPTER
        if name.quant is None and snapshot.files.issuperset(_ADAPTER):
            snapshot.fetch(config, None)
            return snapshot.fetch(weights, progress).parent
        if choice.gguf_models(snapshot.files):
            return snapshot.fetch(choice.choose(name, snapshot.files)[0], progress)
        raise ModelError(
            f"{name} is not a LoRA adapter, which is a GGUF file, or {config} with {weights} at "
            "the top of a repo"
        )

    return _online_or_cached(name, fetch)


def _online_or_cached(name: Name, fetch: Callable[[Snapshot], T]) -> T:
    try:
        return fetch(hub.latest(name))
    except hub.UnreachableError:
        for snapshot in hub.cached(name):
            with suppress(ModelError):
                return fetch(snapshot)
        raise


def _is_converted(name: Name, snapshot: Snapshot) -> bool:
    """Whether the name means the repo's safetensors, rather than one of its GGUF files."""
    ggufs = choice.gguf_models(snapshot.files)
    if "config.json" not in snapshot.files or not any(
        file.endswith(".safetensors") for file in snapshot.files
    ):
        return not ggufs
    if name.quant is None:
        return True
    convertible = choice.type_name(name.quant) in TYPES
    if not ggufs and not convertible:
        raise ModelError(
            f"{name.repo} has no GGUF files, and its safetensors convert only to "
            f"{', '.join(TYPES)}; for {name.quant}, name a GGUF repo of this model"
        )
    return convertible and not choice.matches(ggufs, name.quant)


def _checkpoint(snapshot: Snapshot, progress: Progress | None, arch: object) -> Path:
    """The weights come last: after the config is accepted, and as a sign that the rest is there."""
    with importing:
        from nopal.convert.plan import converter_for

    files = snapshot.files
    if "config.json" not in files or not any(file.endswith(".safetensors") for file in files):
        raise ModelError(f"{snapshot.repo} is a repo {lack(files)}")
    snapshot.fetch("config.json", None)
    try:
        converter_for(snapshot.folder, arch)
    except ModelError as error:
        raise ModelError(str(error).replace(str(snapshot.folder), snapshot.repo)) from error
    for file in (*SETTINGS, *PREPROCESSORS):
        if file in files:
            snapshot.fetch(file, progress if file == "tokenizer.json" else None)
    templates = [file for file in files if re.fullmatch(rf"{TEMPLATES}/[^/]+\.jinja", file)]
    for file in sorted(files.intersection([*module_files(snapshot.folder), *templates])):
        snapshot.fetch(file, None)
    weights = weight_names(snapshot.folder, files)
    if not weights:
        raise ModelError(f"{snapshot.repo} is a repo {lack(files)}")
    for file in weights:
        snapshot.fetch(file, progress)
    return snapshot.folder
