"""An adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nopal.adapters.pairs import Pair
from nopal.convert.folder import file_names, read_json
from nopal.convert.names import Renamer, is_rotated
from nopal.convert.recipe import adjacent_order
from nopal.convert.weights import Weight, read_weights
from nopal.errors import ModelError
from nopal.hooks.conversion import Conversion, Part

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "merge it with PEFT and convert the result"
# Settings that make an adapter more than a sum of low-rank pairs, unless they are off.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "lora_bias": "a bias of its own",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted experts",
}
# The other ways to start training take the pairs' first value out of the base's weights.
_KEEPS_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# Trainers fuse and unfuse these, whatever the architecture.
_FUSED_NAMES = {"model.layers.{layer}.self_attn.qkv_proj": "blk.{layer}.attn_qkv"}
_FUSED_NAMES |= {"model.layers.{layer}.mlp.gate_up_proj": "blk.{layer}.ffn_up"}


def read_peft(folder: Path, layout: Conversion, paired_head: int) -> dict[str, Pair]:
    """The pairs by GGUF name. With `paired_head`, the base's Q and K have adjacent pairs."""
    _check_files(folder)
    config = _Config(folder / CONFIG)
    modules = _modules(folder / WEIGHTS)
    names = {**_FUSED_NAMES, **layout.names}
    renamer = Renamer(Conversion(layout.architecture, names=names, ignored=layout.ignored), modules)
    pairs = {}
    for module, halves in modules.items():
        if not config.targets(module):
            continue
        if ".experts." in f"{module}.":
            raise ModelError(f"{folder} adapts the experts in {module}, which is not supported")
        if (named := renamer.parts(f"{module}.weight")) is None:
            raise ModelError(
                f"{folder} is for another base model: a {layout.architecture} model has no {module}"
            )
        for part in named[0]:
            try:
                pair = _cut(_pair(module, halves, config), part, paired_head)
            except (IndexError, ValueError):
                raise ModelError(
                    f"{folder} is for another base model: {module} has another size"
                ) from None
            pairs[part.name] = pair
    return pairs


class _Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = values = read_json(path, required=True)
        if str(kind := values.get("peft_type", "LORA")).upper() != "LORA":
            raise ModelError(f"{path}: peft_type is {kind!r:.40}, and only LORA is supported")
        for key, what in _UNSUPPORTED.items():
            if values.get(key):
                raise ModelError(
                    f"{path}: {key} is {values[key]!r:.60} ({what}), which is not supported; "
                    f"{_MERGE}"
                )
        if (start := values.get("init_lora_weights")) not in _KEEPS_BASE:
            raise ModelError(
                f"{path}: init_lora_weights is {start!r:.40}, which changed the base's weights; "
                f"{_MERGE}"
            )

    def targets(self, module: str) -> bool:
        """Whether PEFT would load this module's weights."""

        def among(names: list[Any]) -> bool:
            return any(module == name or module.endswith(f".{name}") for name in names)

        excluded, wanted = (self._values.get(f"{key}_modules") for key in ("exclude", "target"))
        if isinstance(excluded, str) and self._matches(excluded, module):
            return False
        if isinstance(excluded, list) and among(excluded):
            return False
        # A regular expression names modules as they were when loaded, not always as saved.
        if not isinstance(wanted, list) or module in wanted:
            return True
        chosen = self._values.get("layers_to_transform")
        layers = [chosen] if isinstance(chosen, int) else chosen
        layer = re.search(r"\.(\d+)\.", module)
        if isinstance(layers, list) and layers and not (layer and int(layer[1]) in layers):
            return False
        return among(wanted)

    def rank(self, module: str) -> float:
        return self._number("r", "rank_pattern", module)

    def scale(self, module: str) -> float:
        rank, stabilized = self.rank(module), self._values.get("use_rslora")
        alpha = self._number("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if stabilized else rank)

    def _number(self, key: str, patterns_key: str, module: str) -> float:
        """The value of the first pattern that ends the module's name, or else the usual one."""
        patterns = self._values.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise ModelError(f"{self.path}: {patterns_key} should be an object")
        own = (patterns[p] for p in patterns if self._matches(rf"(.*\.)?({p})", module))
        value = next(own, self._values.get(key, 8))
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise ModelError(f"{self.path}: {key} of {module} is not a number: {value!r:.40}")
        return float(value)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except re.error as error:
            raise ModelError(f"{self.path} has the bad pattern {pattern!r:.80}: {error}") from None


def _check_files(folder: Path) -> None:
    names = file_names(folder)
    if CONFIG not in names:
        raise ModelError(f"{folder} has no {CONFIG}, so it is not a PEFT adapter")
    if WEIGHTS not in names:
        pickled = "; load its .bin with PEFT and save it again" * ("adapter_model.bin" in names)
        raise ModelError(f"{folder} has no {WEIGHTS}{pickled}")


def _modules(path: Path) -> dict[str, dict[str, Weight]]:
    """The halves A and B of each module, by its name in the base model."""
    modules: dict[str, dict[str, Weight]] = {}
    for name, weight in read_weights([path]).items():
        name = name.removeprefix("base_model.model.")
        if found := re.fullmatch(r"(.+)\.lora_([AB])(\.default)?\.weight", name):
            weight.check_readable()
            modules.setdefault(found[1], {})[found[2]] = weight
        elif not name.endswith("lm_head.base_layer.weight"):  # a copy of the base's own
            raise ModelError(
                f"{path} holds {name}, which is not half of a linear layer's LoRA pair; {_MERGE}"
            )
    return modules


def _pair(module: str, halves: Mapping[str, Weight], config: _Config) -> Pair:
    path = next(iter(halves.values())).path
    if missing := {"A", "B"} - halves.keys():
        raise ModelError(f"{path} lacks {module}.lora_{missing.pop()}.weight")
    a, b, rank = halves["A"], halves["B"], config.rank(module)
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] == rank):
        raise ModelError(
            f"{path}: the halves of {module} have the shapes {a.shape} and {b.shape}, but "
            f"{CONFIG} gives it rank {rank:g}"
        )
    with np.errstate(all="ignore"):
        return Pair(a.rows(0, a.shape[0]), b.rows(0, b.shape[0]) * config.scale(module))


def _cut(pair: Pair, part: Part, paired_head: int) -> Pair:
    """Do to the pair what the converter did to its matrix."""

    def chosen(choice: Any, count: int) -> Any:
        if not (choice is None or isinstance(choice, slice) or len(choice) == count):
            raise IndexError
        return slice(None) if choice is None else choice if isinstance(choice, slice) else [*choice]

    a = pair.a[:, chosen(part.columns, pair.a.shape[1])]
    b = pair.b[chosen(part.rows, len(pair.b))]
    if paired_head and is_rotated(part.name):
        b = b[adjacent_order(len(b), paired_head)]
    return Pair(a, b)
