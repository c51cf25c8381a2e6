"""Choose one model among the GGUF files of a repo."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath

from nopal.errors import ModelError
from nopal.sources.names import QUANT, Name

# A name with no quantization takes the first of these that the repo has.
PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4", "Q4_K_S", "Q4_0", "Q4_K_XL", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q6_K", "Q8_0", "Q8", "F16", "BF16", "F32"),
)
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_LABEL = re.compile(rf"(?<![a-z\d]){QUANT}(?![a-z\d])", re.IGNORECASE)
# Files that go beside a model: an image tower, a quantizer's statistics, and draft heads.
_HEADS = r"(?:mtp|dflash\d*|eagle\d|dspark)"
_BESIDE = re.compile(rf"mmproj|imatrix\.gguf$|(?:^|/){_HEADS}[-_./]", re.IGNORECASE)
_MAY_BE_HEAD = re.compile(rf"[-_.]{_HEADS}[-_.][^/]*$", re.IGNORECASE)


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """The files of each model, by its name without a shard number or suffix.

    A word such as MTP inside a name marks a draft head, unless every model's name has one.
    """
    whole = [file for file in files if not _BESIDE.search(file)]
    return _grouped([file for file in whole if not _MAY_BE_HEAD.search(file)]) or _grouped(whole)


def _grouped(files: Collection[str]) -> dict[str, list[str]]:
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if not file.lower().endswith(".gguf"):
            continue
        if shard := _SHARD.fullmatch(file):
            stem, count = shard["stem"], int(shard["count"])
            if stem not in models:
                models[stem] = [f"{stem}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
        else:
            models[file[: -len(".gguf")]] = [file]  # rather this than the same model in shards
    return models


def type_name(quant: str) -> str:
    """One spelling of a quantization: `fp16` is `F16`."""
    return re.sub(r"^FP(?=\d\d$)", "F", quant.upper())


def matches(models: Collection[str], quant: str) -> list[str]:
    """The models that a file's name, a quantization, a folder or a word of a name picks.

    Q4_K is not Q4_K_M, nor F16 BF16.
    """
    shard = _SHARD.fullmatch(quant)
    wanted = (shard["stem"] if shard else quant).upper().removesuffix(".GGUF")
    word = re.compile(rf"(?<![A-Z\d]){re.escape(wanted)}(?![A-Z\d])")
    is_word = not _LABEL.fullmatch(quant) and not quant.lower().endswith(".gguf")
    return (
        [stem for stem in models if wanted == stem.upper()]
        or [stem for stem in models if wanted == PurePosixPath(stem).name.upper()]
        or [stem for stem in models if _label(stem) == type_name(wanted)]
        or [stem for stem in models if _label(stem) == f"UD-{wanted}"]
        or [stem for stem in models if is_word and word.search(stem.upper())]
    )


def choose(name: Name, files: Collection[str]) -> list[str]:
    """The file that the name picks, or all its shards in order. Any file's own name picks it."""
    is_file = (name.quant or "").lower().endswith(".gguf")
    models = _grouped(files) if is_file else gguf_models(files)
    if not models:
        raise ModelError(f"{name.repo} has no GGUF file of a model")
    if name.quant is not None:
        found = matches(models, name.quant)
    else:
        found = next(filter(None, (matches(models, quant) for quant in PREFERRED)), list(models))
    if found and all(stem.startswith(f"{min(found)}-") for stem in sorted(found)[1:]):
        found = [min(found)]  # the others are its variants, such as Q4_K_M-hip-optimized
    if len(found) > 1:
        options = ", ".join(str(replace(name, quant=f"{stem}.gguf")) for stem in found)
        raise ModelError(f"{name} fits several files; name one of {options}")
    if not found:
        labels = ", ".join(sorted({_label(stem) or f"{stem}.gguf" for stem in models}))
        raise ModelError(
            f"{name.repo} has no {name.quant or 'GGUF'} file; write "
            f"{replace(name, quant='QUANT')} with one of {labels}"
        )
    if missing := [shard for shard in models[found[0]] if shard not in files]:
        raise ModelError(f"{name.repo} lacks the shard {missing[0]}")
    return models[found[0]]


def _label(stem: str) -> str:
    labels = [type_name(match[0]) for match in _LABEL.finditer(stem)]
    return labels[-1] if labels else ""
