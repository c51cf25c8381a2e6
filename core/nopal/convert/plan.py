"""Ask the plugins how a checkpoint converts, and pair each GGUF tensor with its source."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from nopal.convert.embedder import Embedder, read_embedder
from nopal.convert.folder import file_names, read_json, source_files
from nopal.convert.names import EMBEDDING, OUTPUT, Place, Renamer, by_layer, is_rotated
from nopal.convert.recipe import Recipe, adjacent_order
from nopal.convert.weights import Weight, read_weights
from nopal.errors import ModelError, PluginError
from nopal.hooks import registry
from nopal.hooks.conversion import Checkpoint, Conversion, Part
from nopal.hooks.manager import Hooks
from nopal.hooks.registry import Plugin

__all__ = ["EMBEDDING", "OUTPUT", "Plan", "adjacent_order", "converter_for", "plan_for"]

POSITIONS = "position_embd.weight"


@dataclass(frozen=True)
class Plan:
    """`steps` holds, by GGUF name, every tensor that comes from the checkpoint."""

    checkpoint: Checkpoint
    plugin: Plugin
    conversion: Conversion
    steps: Mapping[str, Recipe]
    embedder: Embedder | None


def plan_for(folder: Path, arch: object = None) -> Plan:
    """Read the config and the tensors' headers. `arch` names the plugin, as it does at load."""
    source_files(folder)  # what is missing is named first, and then a fault in the config
    converter_for(folder, arch)
    weights = checkpoint_weights(folder)
    checkpoint, plugin, conversion = converter_for(folder, arch, weights)
    # A trainer that merges an adapter into a quantized base saves floats, and the base's config.
    if checkpoint.config.get("quantization_config") and not all(
        weight.readable or weight.dtype == "I64" for weight in weights.values()
    ):
        raise _already_quantized(folder)
    conversion = _with_arrays(conversion, weights, folder)
    steps = recipes(weights, checkpoint, conversion, plugin)
    embedder = read_embedder(folder)
    if embedder and POSITIONS in steps:  # GGUF has a row for each position of the context
        used = Part(POSITIONS, rows=slice(embedder.length))
        steps[POSITIONS] = replace(steps[POSITIONS], part=used)
    _tie(steps, checkpoint, headless=embedder is not None)
    return Plan(checkpoint, plugin, conversion, steps, embedder)


def checkpoint_weights(folder: Path) -> dict[str, Weight]:
    paths = (path for path in source_files(folder) if path.parent == folder)
    return read_weights([path for path in paths if path.match("*.safetensors")])


def recipes(
    weights: Mapping[str, Weight],
    checkpoint: Checkpoint,
    conversion: Conversion,
    plugin: Plugin,
    *,
    tower: bool = False,
) -> dict[str, Recipe]:
    """How each GGUF tensor is made. A tower takes only the tensors that it names."""
    steps = {}
    for part, sources in _sources(weights, Renamer(conversion, weights, tower), conversion, plugin):
        transforms = [f for key, f in conversion.transforms.items() if fnmatchcase(part.name, key)]
        step = replace(_step(part, sources), transforms=tuple(transforms))
        if conversion.pairing == "adjacent" and is_rotated(part.name):
            step = replace(step, paired_head=_paired_head(step, checkpoint))
        steps[part.name] = step
    return steps


def converter_for(
    folder: Path, arch: object = None, weights: Mapping[str, Weight] | None = None
) -> tuple[Checkpoint, Plugin, Conversion]:
    """The most specific plugin that converts this config, and its answer."""
    config = _text_config(read_json(folder / "config.json", required=True))
    checkpoint = Checkpoint(folder, config, {name: w.shape for name, w in (weights or {}).items()})
    kind = checkpoint.model_type
    _refuse_quantized_download(checkpoint)
    plugins = (
        registry.installed() if arch is None else [registry.find(arch, registry.ARCHITECTURES)]
    )
    answers, failures = [], []
    for plugin in plugins:
        try:
            if plugin.error:
                raise PluginError(plugin.error)
            hooks = Hooks(plugin)
            conversion = hooks.call("convert", checkpoint=checkpoint)
        except PluginError as error:
            failures.append(f". Not asked: {plugin.name} ({error})")
            continue
        if conversion and (arch is not None or plugin.name in hooks.answers["convert"]):
            answers.append((checkpoint, plugin, conversion))
    winners = registry.winners([plugin for _, plugin, _ in answers])
    answers = [answer for answer in answers if any(answer[1] is plugin for plugin in winners)]
    if len(answers) > 1:
        rivals = " and ".join(repr(plugin.name) for _, plugin, _ in answers)
        raise PluginError(f"plugins {rivals} each convert {folder}; use `nopal convert --arch`")
    if not answers:
        asked = ", ".join(plugin.name for plugin in plugins if not plugin.error)
        raise ModelError(
            f"no plugin converts {folder}, whose model_type is {kind!r} (asked: {asked}). "
            f"Install a plugin for it, or start one with `nopal new-plugin`{''.join(failures)}"
        )
    _, plugin, conversion = answers[0]
    return replace(checkpoint, config=conversion.config or checkpoint.config), plugin, conversion


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also sees or hears keeps its language model's settings one level down."""
    text = config.get("text_config")
    outer = {key: config[key] for key in ("model_type", "tie_word_embeddings") if key in config}
    return config | text | outer if isinstance(text, dict) else config


def _refuse_quantized_download(checkpoint: Checkpoint) -> None:
    """Before the weights are there, only the config can tell. Two methods may yet convert."""
    settings = checkpoint.config.get("quantization_config")
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in (None, "bitsandbytes", "mxfp4") and not any(
        name.endswith(".safetensors") for name in file_names(checkpoint.folder)
    ):
        raise _already_quantized(checkpoint.folder)


def _already_quantized(folder: Path) -> ModelError:
    return ModelError(f"{folder} is already quantized (quantization_config); use its original")


def _sources(
    weights: Mapping[str, Weight], renamer: Renamer, conversion: Conversion, plugin: Plugin
) -> Iterable[tuple[Part, dict[Place, Weight]]]:
    """Each GGUF tensor, and its source: under None, or under each index of a stack."""
    found: dict[str, tuple[Part, dict[Place, Weight]]] = {}
    for name in sorted(weights, key=by_layer):
        if (named := renamer.parts(name)) is None:
            raise ModelError(
                f"{weights[name].path} has the tensor {name}, for which the hook 'convert' of "
                f"plugin {plugin.name!r} has no GGUF name"
            )
        parts, index = named
        for part in parts:
            _, sources = found.setdefault(part.name, (part, {}))
            taken = index in sources or (sources and None in (index, *sources))
            if taken or part.name in conversion.vectors:
                raise PluginError(
                    f"plugin {plugin.name!r}, hook 'convert': two tensors become {part.name}"
                )
            weights[name].check_readable()
            sources[index] = weights[name]
    return found.values()


def _step(part: Part, sources: Mapping[Place, Weight]) -> Recipe:
    first = next(iter(sources.values()))
    if None in sources:
        return Recipe(part, first)
    kind = "shard" if ("shard", 0) in sources else next(place[0] for place in sources if place)
    alike = slice(kind == "shard", None)  # the last shard may be short
    for index in range(len(sources)):
        if (kind, index) not in sources:
            raise ModelError(f"{first.path.parent} lacks {kind} {index} of {part.name}")
        if (other := sources[kind, index]).shape[alike] != first.shape[alike]:
            raise ModelError(
                f"{other.path}: {other.name} has the shape {other.shape}, but {first.name} has "
                f"{first.shape}"
            )
    stack = tuple(sources[kind, index] for index in range(len(sources)))
    return Recipe(part, first, stack, joined=kind == "shard")


def _with_arrays(conversion: Conversion, weights: dict[str, Weight], folder: Path) -> Conversion:
    """Move the tensors that are to be metadata there."""
    metadata = dict(conversion.metadata)
    for pattern, key in conversion.arrays.items():
        names = [name for name in weights if fnmatchcase(name, pattern)]
        if len(names) != 1:
            raise ModelError(f"{folder} has {len(names)} tensors named {pattern}; expected one")
        metadata[key] = weights.pop(names[0]).integers()
    return replace(conversion, metadata=metadata)


def _paired_head(step: Recipe, checkpoint: Checkpoint) -> int:
    weight, rows = step.source, step.shape[0]
    head = checkpoint.head_size
    if head < 2 or head % 2 or rows % head:
        raise ModelError(
            f"{weight.path}: {weight.name} has {rows} rows, which are not whole heads "
            f"of an even size; config.json gives a head size of {head}"
        )
    if checkpoint.rope_width != head:
        raise ModelError(
            f"{checkpoint.folder}: a partial_rotary_factor is not supported for this architecture"
        )
    return head


def _tie(steps: dict[str, Recipe], checkpoint: Checkpoint, *, headless: bool) -> None:
    """A GGUF is tied by leaving its output out. A checkpoint may store either copy, or both."""
    tied = checkpoint.get("tie_word_embeddings", bool, None)
    if tied is False and OUTPUT not in steps and not headless:
        raise ModelError(f"{checkpoint.folder} lacks lm_head.weight, and its config is not tied")
    if tied and OUTPUT in steps:
        head = steps[OUTPUT]
        table = steps.setdefault(EMBEDDING, replace(head, part=Part(EMBEDDING)))
        if table.source.shape == head.source.shape and all(
            map(np.array_equal, table.chunks(), head.chunks())
        ):
            del steps[OUTPUT]
    if EMBEDDING not in steps:
        raise ModelError(f"{checkpoint.folder} lacks the tensor model.embed_tokens.weight")
