"""Convert a Hugging Face folder, and check that the result loads before it gets its name."""

import os
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, LlamaFileType
from gguf import GGMLQuantizationType as Type

from nopal.checks import real
from nopal.convert import atomic
from nopal.convert.dimensions import model_metadata
from nopal.convert.folder import SNR_FLOOR, TYPES, Progress, source_files
from nopal.convert.plan import EMBEDDING, OUTPUT, Plan, plan_for
from nopal.convert.quality import Report
from nopal.convert.vocabulary import tokenizer_metadata
from nopal.convert.writer import Pending, write_gguf
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile
from nopal.hooks.manager import Hooks
from nopal.hooks.network import build_network


def convert_folder(
    folder: Path,
    output: Path,
    type: str = "Q8_0",
    *,
    force: bool = False,
    snr_floor: float = SNR_FLOOR,
    name: str | None = None,
    arch: object = None,
    pre_tokenizer: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write `output`. `name` becomes `general.name`, and is the folder's by default."""
    if type not in TYPES:
        raise InputError(f"the type must be one of {', '.join(TYPES)}, not {type!r}")
    real("the SNR floor", snr_floor, 0)
    plan = plan_for(folder, arch)
    if os.path.exists(output) and any(map(output.samefile, source_files(folder))):  # noqa: PTH110
        raise ModelError(f"{output} is one of the files to convert; choose another name")
    name = os.fsencode(name or folder.resolve().name).decode(errors="replace")
    tensors = _tensors(plan, Type[type])
    with atomic.writing(output, replace=force) as file:
        advance = _counter(progress, f"Converting {name} to {type}", plan, tensors)
        advance(0)
        metadata = _metadata(plan, name, type, pre_tokenizer)
        found = write_gguf(file, metadata, tensors, snr_floor, advance)
        _check_loads(atomic.draft_of(output), plan)
        size = os.fstat(file.fileno()).st_size
    return Report(output, size, found)


def _metadata(plan: Plan, name: str, type: str, pre_tokenizer: str | None) -> dict[str, Any]:
    conversion, vocab = plan.conversion, plan.steps[EMBEDDING].source.shape[0]
    if vocab != plan.checkpoint.get("vocab_size", int, vocab):
        raise ModelError(
            f"{plan.checkpoint.folder}: the embedding has {vocab} rows, but config.json gives "
            f"a vocab_size of {plan.checkpoint.config['vocab_size']}"
        )
    keys = {
        "general.architecture": conversion.architecture,
        "general.name": name,
        "general.file_type": int(LlamaFileType[f"MOSTLY_{type}"]),
        "general.quantization_version": GGML_QUANT_VERSION,
        "{arch}.vocab_size": vocab,
        **model_metadata(plan.checkpoint, conversion),
        **tokenizer_metadata(plan.checkpoint, vocab, pre_tokenizer or conversion.pre_tokenizer),
        **conversion.metadata,
    }
    keys = {key.replace("{arch}", conversion.architecture): value for key, value in keys.items()}
    return {key: value for key, value in keys.items() if value is not None}


def _tensors(plan: Plan, wanted: Type) -> list[Pending]:
    def vector(name: str, values: Sequence[float]) -> Pending:
        return Pending(name, (len(values),), Type.F32, lambda: [np.asarray(values, np.float32)])

    tensors = [vector(name, values) for name, values in plan.conversion.vectors.items()]
    head = OUTPUT if OUTPUT in plan.steps else EMBEDDING
    for name, step in plan.steps.items():
        # Errors in the head go straight into the logits, so it never gets only four bits.
        kind = Type.Q8_0 if name == head and wanted == Type.Q4_0 else wanted
        shape = step.source.shape
        tensors.append(Pending(name, shape, kind if len(shape) > 1 else Type.F32, step.chunks))
    return tensors


def _counter(
    progress: Progress | None, label: str, plan: Plan, tensors: Sequence[Pending]
) -> Callable[[int], None]:
    """Turn counts of values into the share of the checkpoint's bytes that is done."""
    values = sum(prod(tensor.shape) for tensor in tensors)
    total = sum(path.stat().st_size for path in {s.source.path for s in plan.steps.values()})
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(label, total * done // values, total)

    return advance


def _check_loads(draft: Path, plan: Plan) -> None:
    try:
        with ModelFile(draft) as file:
            build_network(file, Hooks(plan.plugin))
    except ModelError as error:
        problem = str(error).replace(str(draft), "the result")
        raise ModelError(
            f"{plan.checkpoint.folder} does not convert to a model that loads: {problem}"
        ) from error
