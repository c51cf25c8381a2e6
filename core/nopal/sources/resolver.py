"""The ways in. Each imports the hub's client and the converter only if it has work for them."""

import os
from pathlib import Path

from nopal.convert.folder import Progress
from nopal.errors import ModelError
from nopal.imports import importing
from nopal.sources import cache
from nopal.sources.names import Name, identify, parse


def resolve(model: str | os.PathLike[str], *, progress: Progress | None = None) -> Path:
    """The GGUF for a file, a Hugging Face folder, `owner/repo[:QUANT]` or an alias.

    A name that has been resolved before needs no network.
    """
    source = identify(model)
    if isinstance(source, Name) and (entry := cache.lookup(str(source))):
        return entry.files[0]
    return _prepare(source, progress, refresh=False)


def pull(model: str | os.PathLike[str], *, progress: Progress | None = None) -> Path:
    """Like `resolve`, but a name is brought up to the repo's latest commit."""
    return _prepare(identify(model), progress, refresh=True)


def checkpoint_folder(
    model: str | os.PathLike[str], *, progress: Progress | None = None, arch: object = None
) -> Path:
    """The Hugging Face folder for a folder, `owner/repo` or an alias."""
    source = identify(model)
    if isinstance(source, Path):
        if not source.is_dir():
            raise ModelError(
                f"{source} is a file; name the folder or repo that holds a model's config.json "
                "and safetensors"
            )
        return source
    if source.quant:
        raise ModelError(f"{source} names a GGUF; name the repo of the model's safetensors")
    with importing:
        from nopal.sources.remote import fetch_checkpoint
    return fetch_checkpoint(source, progress, arch)


def adapter_path(adapter: str | os.PathLike[str], *, progress: Progress | None = None) -> Path:
    """The PEFT folder or the GGUF file of a LoRA adapter, for a path or a repo."""
    path = Path(os.path.expanduser(adapter))  # noqa: PTH111 (Path's can raise)
    if isinstance(adapter, str) and not os.path.lexists(path) and (name := parse(adapter)):
        with importing:
            from nopal.sources.remote import fetch_adapter
        return fetch_adapter(name, progress)
    if not adapter or not os.path.lexists(path):
        raise ModelError(f"the adapter {str(adapter)!r} is not a file, a folder or an owner/repo")
    return path


def _prepare(source: Path | Name, progress: Progress | None, *, refresh: bool) -> Path:
    if isinstance(source, Name):
        with importing:
            from nopal.sources.remote import fetch_model
        return fetch_model(source, progress, refresh=refresh)
    if source.is_dir():
        folder = source.resolve()
        return cache.converted(str(folder), folder, "Q8_0", progress)
    return source
