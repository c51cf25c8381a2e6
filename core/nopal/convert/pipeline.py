"""Convert a Hugging Face folder or a GGUF, and check that the result loads before it is named."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, LlamaFileType
from numpy.typing import NDArray

from nopal.adapters import Adapter, Pair, read_adapter
from nopal.adapters.reading import Base, adapter_for
from nopal.checks import real, whole
from nopal.convert import atomic
from nopal.convert.folder import TYPES, Progress, default_floor, source_files
from nopal.convert.mixes import choose_types
from nopal.convert.plan import plan_for
from nopal.convert.quality import Report
from nopal.convert.source import Source, Values, checkpoint_source, gguf_source
from nopal.convert.writer import Pending, write_gguf
from nopal.engine.system import default_threads
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile
from nopal.hooks.manager import Hooks, hooks_for
from nopal.hooks.network import build_network

MAX_THREADS = 1024


def convert_folder(
    folder: Path,
    output: Path,
    type: str = "Q8_0",
    *,
    force: bool = False,
    snr_floor: float | None = None,
    name: str | None = None,
    arch: object = None,
    pre_tokenizer: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write `output`. `name` becomes `general.name`, and is the folder's by default."""
    job = _Job(output, type, force, snr_floor, threads, progress)
    plan = plan_for(folder, arch)
    job.spare(source_files(folder))
    name = os.fsencode(name or folder.resolve().name).decode(errors="replace")
    source = checkpoint_source(plan, name, pre_tokenizer)
    if lora is not None:
        shapes = {key: values.shape for key, values in source.tensors.items()}
        paired = max(step.paired_head for step in plan.steps.values())
        adapter = adapter_for(lora, Base(folder, plan.conversion, shapes, paired), progress)
        source = job.merged(source, adapter)
    return job.write(source, folder, name, Hooks(plan.plugin))


def convert_gguf(
    path: Path,
    output: Path,
    type: str = "Q8_0",
    *,
    force: bool = False,
    snr_floor: float | None = None,
    arch: object = None,
    pre_tokenizer: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the model of an F32, F16, BF16 or Q8_0 file again, in another type."""
    job = _Job(output, type, force, snr_floor, threads, progress)
    with ModelFile(path, {"tokenizer.ggml.pre": pre_tokenizer} if pre_tokenizer else None) as file:
        job.spare(file.paths)
        source, hooks = gguf_source(file), hooks_for(file, arch)
        build_network(file, hooks)  # a fault is named now, not after the work
        if lora is not None:
            source = job.merged(source, read_adapter(lora, file, hooks, progress=progress))
        return job.write(source, path, path.name, hooks)


class _Job:
    def __init__(
        self,
        output: Path,
        type: str,
        force: bool,
        snr_floor: float | None,
        threads: int | None,
        progress: Progress | None,
    ) -> None:
        if type not in TYPES:
            raise InputError(f"the type must be one of {', '.join(TYPES)}, not {type!r}")
        self.output, self.type, self.force, self.progress = output, type, force, progress
        self.floor = default_floor(type) if snr_floor is None else snr_floor
        real("the SNR floor", self.floor, 0)
        threads = default_threads() if threads is None else threads
        self.threads = whole("threads", threads, 1, MAX_THREADS)

    def spare(self, inputs: Iterable[Path]) -> None:
        if os.path.exists(self.output) and any(map(self.output.samefile, inputs)):  # noqa: PTH110
            raise ModelError(f"{self.output} is one of the files to convert; choose another name")

    def merged(self, source: Source, adapter: Adapter) -> Source:
        self.spare(adapter.files)
        tensors = dict(source.tensors)
        for name, pair in adapter.pairs.items():
            if kept := tensors[name].kept:
                raise ModelError(f"an adapter cannot be merged into {name}, which is {kept.name}")
            tensors[name] = replace(tensors[name], chunks=partial(_adapted, tensors[name], pair))
        return replace(source, tensors=tensors)

    def write(self, source: Source, origin: Path, name: str, hooks: Hooks) -> Report:
        metadata = {
            **source.metadata,
            "general.file_type": int(LlamaFileType[f"MOSTLY_{self.type}"]),
            "general.quantization_version": GGML_QUANT_VERSION,
        }
        shapes = {key: values.shape for key, values in source.tensors.items()}
        types = choose_types(shapes, self.type, metadata)
        tensors = [
            Pending(key, values.shape, values.kept or types[key], values.chunks)
            for key, values in source.tensors.items()
        ]
        with atomic.writing(self.output, replace=self.force) as file:
            advance = self._counter(f"Converting {name} to {self.type}", source)
            advance(0)
            found = write_gguf(file, metadata, tensors, self.floor, advance, self.threads)
            _check_loads(Path(file.name), origin, hooks)
            size = os.fstat(file.fileno()).st_size
        return Report(self.output, size, found)

    def _counter(self, label: str, source: Source) -> Callable[[int], None]:
        """Turn counts of values into the share of the source's bytes that is done."""
        values = sum(prod(tensor.shape) for tensor in source.tensors.values())
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if self.progress is not None:
                self.progress(label, source.size * done // values, source.size)

        return advance


def _adapted(base: Values, pair: Pair) -> Iterator[NDArray[Any]]:
    row = 0
    for chunk in base.chunks():
        yield chunk + pair.b[row : row + len(chunk)] @ pair.a
        row += len(chunk)


def _check_loads(draft: Path, origin: Path, hooks: Hooks) -> None:
    try:
        with ModelFile(draft) as file:
            layers = file.get("{arch}.block_count", int, 0)
            if file.get("{arch}.nextn_predict_layers", int, -1) != layers:  # or it is only a head
                build_network(file, hooks)
    except ModelError as error:
        problem = str(error).replace(str(draft), "the result")
        raise ModelError(f"{origin} does not convert to a model that loads: {problem}") from error
