"""What a conversion reads: a Hugging Face folder, or a GGUF of a finer type."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from nopal.convert.dimensions import model_metadata
from nopal.convert.embedder import rerank_template
from nopal.convert.generation import sampling_metadata
from nopal.convert.names import EMBEDDING, OUTPUT
from nopal.convert.native import widen
from nopal.convert.plan import Plan
from nopal.convert.recipe import CHUNK_VALUES, Recipe
from nopal.convert.vocabulary import tokenizer_metadata
from nopal.errors import ModelError
from nopal.files import ModelFile, Tensor
from nopal.hooks.conversion import Part

_FINE_ENOUGH = (Type.F32, Type.F16, Type.BF16, Type.Q8_0)


@dataclass(frozen=True)
class Values:
    """A tensor, in runs of whole rows. They are float32, or the bytes of the type `kept`."""

    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[NDArray[Any]]]
    kept: Type | None = None


@dataclass(frozen=True)
class Source:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Values]
    size: int  # in bytes, for the progress bar


def checkpoint_source(plan: Plan, name: str, pre_tokenizer: str | None) -> Source:
    def vector(values: Sequence[float]) -> Values:
        return Values((len(values),), lambda: [np.asarray(values, np.float32)])

    tensors = {key: vector(values) for key, values in plan.conversion.vectors.items()}
    for key, step in plan.steps.items():
        tensors[key] = Values(step.shape, step.chunks, Type.MXFP4 if step.source.pair else None)
    if embedder := plan.embedder:
        for key, weight in embedder.weights.items():
            tensors[key] = Values(weight.shape, Recipe(Part(key), weight).chunks)
        if embedder.answers:
            output = plan.steps.get(OUTPUT, plan.steps[EMBEDDING])
            tensors["cls.output.weight"] = _rows(output, embedder.answers)
            tensors.pop(OUTPUT, None)
    files = {weight.path for step in plan.steps.values() for weight in (step.source, *step.stack)}
    size = sum(path.stat().st_size for path in files)
    return Source(_metadata(plan, name, pre_tokenizer), tensors, size)


def _rows(step: Recipe, ids: Sequence[int]) -> Values:
    if not all(0 <= id < step.shape[0] for id in ids):
        raise ModelError(f"{step.source.path}: the reranker's tokens {ids} are not in its output")
    rows = [replace(step, part=Part(step.part.name, rows=slice(id, id + 1))) for id in ids]
    return Values((len(ids), step.shape[1]), lambda: [np.vstack([next(r.chunks()) for r in rows])])


def gguf_source(file: ModelFile) -> Source:
    if file.get("general.type", str, "model") == "adapter":
        raise ModelError(f"{file.path} is a LoRA adapter; name its base model, and it with --lora")
    if not file.tensors:
        raise ModelError(f"{file.path} has no tensors")
    tensors = {}
    for name, tensor in file.tensors.items():
        kept = Type.MXFP4 if Type(tensor.type) == Type.MXFP4 else None
        if not kept and Type(tensor.type) not in _FINE_ENOUGH:
            raise ModelError(
                f"{file.path} is already quantized: {name} is {tensor.type.name}. Convert an F16, "
                "BF16 or Q8_0 file of this model, or its safetensors"
            )
        tensors[name] = Values(tensor.shape, partial(_chunks, tensor, raw=bool(kept)), kept)
    metadata = {"general.architecture": file.architecture} | {
        key: value
        for key, value in file.metadata.items()
        if not key.startswith(("split.", "quantize.")) and key != "general.alignment"
    }
    return Source(metadata, tensors, sum(tensor.nbytes for tensor in file.tensors.values()))


def _chunks(tensor: Tensor, *, raw: bool) -> Iterator[NDArray[Any]]:
    rows, columns = prod(tensor.shape[:-1]), tensor.shape[-1]
    matrix, run = replace(tensor, shape=(rows, columns)), max(CHUNK_VALUES // columns, 1)
    for at in range(0, rows, run):
        chunk = matrix.rows(at, min(at + run, rows))
        if Type(tensor.type) == Type.F16:
            yield widen(chunk.raw().view(np.float16).reshape(chunk.shape))
        else:
            yield chunk.raw() if raw else chunk.array()


def _metadata(plan: Plan, name: str, pre_tokenizer: str | None) -> dict[str, Any]:
    checkpoint, conversion = plan.checkpoint, plan.conversion
    vocab = plan.steps[EMBEDDING].shape[0]
    if vocab != checkpoint.get("vocab_size", int, vocab):
        raise ModelError(
            f"{checkpoint.folder}: the embedding has {vocab} rows, but config.json gives "
            f"a vocab_size of {checkpoint.config['vocab_size']}"
        )
    keys = {
        "general.architecture": conversion.architecture,
        "general.name": name,
        **sampling_metadata(checkpoint.folder),
        "{arch}.vocab_size": vocab,
        **model_metadata(checkpoint, conversion),
        **tokenizer_metadata(checkpoint, vocab, pre_tokenizer or conversion.pre_tokenizer),
        **conversion.metadata,
    }
    if embedder := plan.embedder:
        keys |= embedder.metadata
        if embedder.answers:
            keys["tokenizer.chat_template.rerank"] = rerank_template(checkpoint.folder, keys)
        if embedder.length:
            keys["{arch}.context_length"] = min(keys["{arch}.context_length"], embedder.length)
    keys = {key.replace("{arch}", conversion.architecture): value for key, value in keys.items()}
    return {key: value for key, value in keys.items() if value is not None}
