"""Ask the plugins how a checkpoint converts, and pair each GGUF tensor with its source."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.convert.folder import read_json, source_files
from nopal.convert.weights import Weight, read_weights
from nopal.errors import ModelError, PluginError
from nopal.hooks import registry
from nopal.hooks.conversion import Checkpoint, Conversion
from nopal.hooks.manager import Hooks
from nopal.hooks.registry import Plugin

CHUNK_VALUES = 1 << 17  # few enough that the quantizer's temporaries stay in cache
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
NAMES: Mapping[str, str | None] = {
    "model.embed_tokens": "token_embd",
    "model.layers.{layer}.input_layernorm": "blk.{layer}.attn_norm",
    "model.layers.{layer}.self_attn.q_proj": "blk.{layer}.attn_q",
    "model.layers.{layer}.self_attn.k_proj": "blk.{layer}.attn_k",
    "model.layers.{layer}.self_attn.v_proj": "blk.{layer}.attn_v",
    "model.layers.{layer}.self_attn.o_proj": "blk.{layer}.attn_output",
    "model.layers.{layer}.self_attn.rotary_emb": None,  # old checkpoints stored the frequencies
    "model.layers.{layer}.post_attention_layernorm": "blk.{layer}.ffn_norm",
    "model.layers.{layer}.mlp.gate_proj": "blk.{layer}.ffn_gate",
    "model.layers.{layer}.mlp.up_proj": "blk.{layer}.ffn_up",
    "model.layers.{layer}.mlp.down_proj": "blk.{layer}.ffn_down",
    "model.rotary_emb": None,
    "model.norm": "output_norm",
    "lm_head": "output",
}


@dataclass(frozen=True)
class Step:
    """One GGUF tensor. `source.name` is its Hugging Face name.

    With `paired_head`, each head of that many rows goes through `adjacent_order`.
    """

    name: str
    source: Weight
    paired_head: int = 0
    transforms: tuple[Callable[[NDArray[np.float32]], NDArray[Any]], ...] = ()

    def chunks(self) -> Iterator[NDArray[np.float32]]:
        """The converted values, in runs of whole rows."""
        rows, head = self.source.shape[0], self.paired_head or 1
        run = max(CHUNK_VALUES // prod(self.source.shape[1:]) // head, 1) * head
        whole = self._transformed() if self.transforms else None
        for at in range(0, rows, run):
            chunk = self.source.rows(at, at + run) if whole is None else whole[at : at + run]
            yield chunk[adjacent_order(len(chunk), head)] if self.paired_head else chunk

    def _transformed(self) -> NDArray[np.float32]:
        values = self.source.rows(0, self.source.shape[0])
        for transform in self.transforms:
            try:
                values = np.asarray(transform(values), np.float32)
            except Exception as error:
                raise PluginError(f"the transform of {self.name} raised {error!r}") from error
            if values.shape != self.source.shape:
                raise PluginError(
                    f"the transform of {self.name} returned the shape {values.shape}; "
                    f"expected {self.source.shape}"
                )
        return values


@dataclass(frozen=True)
class Plan:
    """`steps` holds, by GGUF name, every tensor that comes from the checkpoint."""

    checkpoint: Checkpoint
    plugin: Plugin
    conversion: Conversion
    steps: Mapping[str, Step]


def adjacent_order(rows: int, head_size: int) -> NDArray[np.intp]:
    """For each GGUF row of Q or K, the Hugging Face row: a head's two halves, interleaved."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)


def plan_for(folder: Path, arch: object = None) -> Plan:
    """Read the config and the tensors' headers. `arch` names the plugin, as it does at load."""
    paths = [path for path in source_files(folder) if path.suffix == ".safetensors"]
    checkpoint, plugin, conversion = converter_for(folder, arch)
    names = {**NAMES, **conversion.names}
    steps: dict[str, Step] = {}
    for weight in sorted(read_weights(paths).values(), key=_by_layer):
        name = _gguf_name(weight, names, plugin)
        if name is None:
            continue
        if name in steps or name in conversion.vectors:
            raise PluginError(f"plugin {plugin.name!r}, hook 'convert': two tensors become {name}")
        weight.check_readable()
        transforms = [f for key, f in conversion.transforms.items() if fnmatchcase(name, key)]
        head = _paired_head(name, weight, checkpoint) if conversion.pairing == "adjacent" else 0
        steps[name] = Step(name, weight, head, tuple(transforms))
    _tie(steps, checkpoint)
    return Plan(checkpoint, plugin, conversion, steps)


def converter_for(folder: Path, arch: object = None) -> tuple[Checkpoint, Plugin, Conversion]:
    """The most specific plugin that converts this config, and its answer."""
    checkpoint = Checkpoint(folder, read_json(folder / "config.json", required=True))
    kind = checkpoint.model_type
    if checkpoint.config.get("quantization_config"):
        raise ModelError(f"{folder} is already quantized (quantization_config); use its original")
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
    extended = {base.name for _, plugin, _ in answers for base in registry.lineage(plugin)[:-1]}
    answers = [answer for answer in answers if answer[1].name not in extended]
    if len(answers) > 1:
        rivals = " and ".join(repr(plugin.name) for _, plugin, _ in answers)
        raise PluginError(f"plugins {rivals} each convert {folder}; use `nopal convert --arch`")
    if not answers:
        asked = ", ".join(plugin.name for plugin in plugins if not plugin.error)
        raise ModelError(
            f"no plugin converts {folder}, whose model_type is {kind!r} (asked: {asked}). "
            f"Install a plugin for it, or start one with `nopal new-plugin`{''.join(failures)}"
        )
    return answers[0]


def _by_layer(weight: Weight) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), weight.name)


def _gguf_name(weight: Weight, names: Mapping[str, str | None], plugin: Plugin) -> str | None:
    stem, _, part = weight.name.rpartition(".")
    layer = re.search(r"(?<=\.)\d+(?=\.)", stem)
    if layer:
        stem = f"{stem[: layer.start()]}{{layer}}{stem[layer.end() :]}"
    for key in (stem, f"model.{stem}"):  # a model that was saved without its head has no prefix
        if key in names:
            target = names[key]
            return target and f"{target}.{part}".replace("{layer}", layer[0] if layer else "")
    raise ModelError(
        f"{weight.path} has the tensor {weight.name}, for which the hook 'convert' of plugin "
        f"{plugin.name!r} has no GGUF name"
    )


def _paired_head(name: str, weight: Weight, checkpoint: Checkpoint) -> int:
    if not re.fullmatch(r"blk\.\d+\.attn_[qk](_norm)?\.(weight|bias)", name):
        return 0
    head = checkpoint.head_size
    if head < 2 or head % 2 or weight.shape[0] % head:
        raise ModelError(
            f"{weight.path}: {weight.name} has {weight.shape[0]} rows, which are not whole heads "
            f"of an even size; config.json gives a head size of {head}"
        )
    if checkpoint.rope_width != head:
        raise ModelError(
            f"{checkpoint.folder}: a partial_rotary_factor is not supported for this architecture"
        )
    return head


def _tie(steps: dict[str, Step], checkpoint: Checkpoint) -> None:
    """A GGUF is tied by leaving its output out. A checkpoint may store either copy, or both."""
    tied = checkpoint.get("tie_word_embeddings", bool, None)
    if tied is False and OUTPUT not in steps:
        raise ModelError(f"{checkpoint.folder} lacks lm_head.weight, and its config is not tied")
    if tied and OUTPUT in steps:
        head = steps[OUTPUT]
        table = steps.setdefault(EMBEDDING, Step(EMBEDDING, head.source, 0, head.transforms))
        if table.source.shape == head.source.shape and all(
            map(np.array_equal, table.chunks(), head.chunks())
        ):
            del steps[OUTPUT]
    if EMBEDDING not in steps:
        raise ModelError(f"{checkpoint.folder} lacks the tensor model.embed_tokens.weight")
