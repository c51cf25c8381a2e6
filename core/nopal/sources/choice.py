"""Choose one model among the GGUF files of a repo."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from nopal.errors import ModelError
from nopal.sources.names import Name

DEFAULT_QUANT = "Q4_K_M"
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_LABEL = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?\d\d)(?![a-z\d])", re.IGNORECASE)


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """The files of each model, by its name without a shard number or suffix."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        base = PurePosixPath(file).name.lower()
        if not base.endswith(".gguf") or "mmproj" in base or base.endswith("imatrix.gguf"):
            continue
        if shard := _SHARD.fullmatch(file):
            stem, count = shard["stem"], int(shard["count"])
            if stem not in models:
                models[stem] = [f"{stem}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
        else:
            models[file[: -len(".gguf")]] = [file]  # rather this than the same model in shards
    return models


def matches(models: Collection[str], quant: str) -> list[str]:
    """The models that a file name or a quantization picks. Q4_K is not Q4_K_M, nor F16 BF16."""
    wanted = quant.upper().removesuffix(".GGUF")
    return (
        [stem for stem in models if wanted in (stem.upper(), PurePosixPath(stem).name.upper())]
        or [stem for stem in models if _label(stem) == wanted]
        or [stem for stem in models if _label(stem) == f"UD-{wanted}"]
    )


def choose(name: Name, files: Collection[str]) -> list[str]:
    """The file that the name picks, or all its shards in order."""
    models = gguf_models(files)
    only = name.quant is None and len(models) == 1
    found = list(models) if only else matches(models, name.quant or DEFAULT_QUANT)
    if len(found) > 1:
        options = ", ".join(f"{name.repo}:{stem}.gguf" for stem in found)
        raise ModelError(f"{name} fits several files; name one of {options}")
    if not found:
        labels = ", ".join(sorted({_label(stem) or f"{stem}.gguf" for stem in models}))
        raise ModelError(
            f"{name.repo} has no {name.quant or DEFAULT_QUANT} file; write {name.repo}:QUANT "
            f"with one of {labels}"
        )
    if missing := [shard for shard in models[found[0]] if shard not in files]:
        raise ModelError(f"{name.repo} lacks the shard {missing[0]}")
    return models[found[0]]


def _label(stem: str) -> str:
    labels = [match[0].upper() for match in _LABEL.finditer(stem)]
    return labels[-1] if labels else ""
