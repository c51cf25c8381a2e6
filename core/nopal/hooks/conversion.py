"""What the `convert` hook is given, and what it answers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from nopal.errors import ModelError, PluginError
from nopal.graph.config import MAX_HEAD_SIZE, MAX_LAYERS
from nopal.graph.rope import Pairing

_REQUIRED: Any = object()
T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class Checkpoint:
    """A Hugging Face model: its folder, and the contents of its config.json.

    `shapes` are its tensors', by name. There are none when a config is tried before the download.
    """

    folder: Path
    config: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @overload
    def get(self, key: str, kind: type[T]) -> T: ...
    @overload
    def get(self, key: str, kind: type[T], default: D) -> T | D: ...
    def get(self, key: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """Return a config value, checked to be an int, float, bool, str, list or dict.

        A null counts as absent. `rope.NAME` is a RoPE setting, however the config spells it:
        `rope.type`, `rope.theta`, `rope.factor` and so on.
        """
        where = self.folder / "config.json"
        settings = self._rope() if key.startswith("rope.") else self.config
        value = settings.get(key.removeprefix("rope."))
        if value is None:
            if default is _REQUIRED:
                raise ModelError(f"{where} lacks {key.replace('rope.', 'the RoPE setting ')}")
            return default
        if kind is float and type(value) is int and abs(value) < 1e38:
            value = float(value)
        if type(value) is not kind or (kind is float and not math.fabs(value) < 1e38):
            raise ModelError(f"{where}: {key} should be {kind.__name__}, not {value!r:.60}")
        return value

    def require(self, key: str, *supported: object) -> None:
        """Refuse a config that sets the key to any other value."""
        if self.config.get(key) not in (None, *supported):
            raise ModelError(
                f"{self.folder / 'config.json'}: {key} is {self.config[key]!r:.60}, which is not "
                f"supported for {self.model_type}"
            )

    def with_defaults(self, **defaults: Any) -> "Checkpoint":
        """The same checkpoint, with the values that transformers assumes for keys that it lacks."""
        return replace(self, config={**defaults, **self.config})

    def for_layers(self, layer_type: str) -> "Checkpoint":
        """The checkpoint as layers of one type see it, where each type has its own RoPE."""
        own = self._nested_rope().get(layer_type)
        if not isinstance(own, dict):
            return self
        return replace(self, config={**self.config, "rope_scaling": None, "rope_parameters": own})

    @property
    def model_type(self) -> str:
        return self.get("model_type", str)

    @property
    def layers(self) -> int:
        count = self.get("num_hidden_layers", int)
        if not 0 < count <= MAX_LAYERS:
            raise ModelError(
                f"{self.folder / 'config.json'}: num_hidden_layers must be 1 to {MAX_LAYERS}, "
                f"not {count}"
            )
        return count

    @property
    def head_size(self) -> int:
        shared = self.get("hidden_size", int) // max(self.get("num_attention_heads", int), 1)
        return self.get("head_dim", int, shared)

    @property
    def rope_width(self) -> int:
        """How many values of each head are rotated."""
        return int(self.head_size * self.get("rope.partial_rotary_factor", float, 1.0))

    def rope_divisors(self, head_size: int) -> list[float]:
        """`rope_freqs` for a "proportional" RoPE, which turns only the first pairs of a head.

        A huge divisor stops each of the rest. For any other type, they are all 1.
        """
        if not 2 <= head_size <= MAX_HEAD_SIZE:
            raise ModelError(f"the head size must be 2 to {MAX_HEAD_SIZE}, not {head_size}")
        if self.get("rope.type", str) != "proportional":
            return [1.0] * (head_size // 2)
        turned = int(self.get("rope.partial_rotary_factor", float, 1.0) * head_size // 2)
        factor = self.get("rope.factor", float, 1.0)
        return [factor if pair < turned else 1e30 for pair in range(head_size // 2)]

    def _nested_rope(self) -> dict[str, Any]:
        return self.get("rope_scaling", dict, {}) or self.get("rope_parameters", dict, {})

    def _rope(self) -> dict[str, Any]:
        nested = self._nested_rope()
        if any(isinstance(value, dict) for value in nested.values()):
            full = self.for_layers("full_attention")
            return ({} if full is self else full._rope()) | {"type": "per-layer"}
        older = {key: self.config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        rope = older | {key: value for key, value in nested.items() if value is not None}
        kind = rope.get("rope_type", rope.get("type", "default"))
        trained = "original_max_position_embeddings"
        return rope | {
            "type": "longrope" if kind == "su" else kind,
            "theta": rope["rope_theta"],
            trained: self.config.get(trained) or rope.get(trained),
        }


@dataclass(frozen=True)
class Part:
    """A GGUF tensor that is cut from a checkpoint's, or laid out otherwise.

    `flattened` joins all axes but the first, and `shape` gives any other arrangement. `transposed`
    swaps the last two axes. Then `rows` and `columns` choose from each matrix: a slice takes some,
    and a list reorders them all, or with a `shape` may take some. A vector has only rows.
    """

    name: str
    rows: slice | Sequence[int] | None = field(default=None, kw_only=True)
    columns: slice | Sequence[int] | None = field(default=None, kw_only=True)
    transposed: bool = field(default=False, kw_only=True)
    flattened: bool = field(default=False, kw_only=True)
    shape: tuple[int, ...] | None = field(default=None, kw_only=True)

    @staticmethod
    def listed(target: "Target") -> list["Part"]:
        found = target if isinstance(target, list | tuple) else [target] if target else []
        return [Part(part) if isinstance(part, str) else part for part in found]


Target = str | Part | list[Part] | tuple[Part, ...] | None


def layer_names(
    names: Mapping[str, Target], stack: str = "model.layers", *, to: str = "blk.{layer}"
) -> dict[str, Target]:
    """Whole names, from those within a layer: `mlp.gate` to `ffn_gate_inp`, say."""
    return {
        f"{stack}.{{layer}}.{name}": f"{to}.{target}"
        if isinstance(target, str)
        else [replace(part, name=f"{to}.{part.name}") for part in Part.listed(target)]
        for name, target in names.items()
    }


def siglip_names(prefix: str) -> dict[str, Target]:
    """The names of a SigLIP tower, which several families have, under a prefix."""
    block = {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
    block |= {f"self_attn.{role}_proj": f"attn_{role}" for role in ("q", "k", "v", "out")}
    return layer_names(block, f"{prefix}.encoder.layers", to="v.blk.{layer}") | {
        f"{prefix}.embeddings.patch_embedding": "v.patch_embd",
        f"{prefix}.embeddings.position_embedding": "v.position_embd",
        f"{prefix}.post_layernorm": "v.post_ln",
    }


@dataclass(frozen=True)
class Conversion:
    """How a checkpoint differs from a plain decoder, whose tensors and keys the core knows.

    - `architecture` becomes `general.architecture`.
    - `names` maps Hugging Face names to GGUF names, without `.weight` or `.bias`. `{layer}` is
      a layer's index, and None leaves a tensor out. A whole name maps to a whole name. Tensors
      that differ only in `{expert}` are stacked, and those that differ in `{shard}` are joined
      row after row. A `Part`, or a list of them, cuts a tensor up.
    - `arrays` maps a shell pattern of Hugging Face names to a key, for a tensor of 64-bit integers
      that the GGUF holds as metadata.
    - `ignored` are shell patterns of Hugging Face names to leave out.
    - `config` is read for the standard keys in place of config.json, if the plugin has filled in
      defaults or renamed keys.
    - `metadata` adds or replaces keys. `{arch}` is the architecture, and None leaves a key out.
    - `transforms` maps a shell pattern of GGUF names, such as `*norm.weight`, to a function
      of the whole tensor that keeps its shape.
    - `vectors` are tensors that the checkpoint does not hold, by full GGUF name.
    - `pairing` is what the plugin's `rope` hook uses. "adjacent" reorders the rows of Q and K.
    - `rope_types` are the scaling types that `vectors` or `metadata` take care of. The core
      writes linear and YaRN scaling, and refuses any other. With "per-layer", it writes those
      of the full layers, and the base of the windowed ones as `rope.freq_base_swa`.
    - `pre_tokenizer` is `tokenizer.ggml.pre`, for a byte BPE that the core does not recognize.
    """

    architecture: str
    names: Mapping[str, Target] = field(default_factory=dict, kw_only=True)
    metadata: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    transforms: Mapping[str, Callable[[NDArray[np.float32]], NDArray[Any]]] = field(
        default_factory=dict, kw_only=True
    )
    vectors: Mapping[str, Sequence[float]] = field(default_factory=dict, kw_only=True)
    pairing: Pairing = field(default="halves", kw_only=True)
    rope_types: Sequence[str] = field(default=(), kw_only=True)
    pre_tokenizer: str | None = field(default=None, kw_only=True)
    ignored: Sequence[str] = field(default=(), kw_only=True)
    config: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    arrays: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.architecture, str) or not self.architecture:
            raise PluginError(f"a Conversion's architecture is a name, not {self.architecture!r}")
        for name in ("names", "metadata", "transforms", "vectors", "config", "arrays"):
            given = getattr(self, name)
            if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
                raise PluginError(f"a Conversion's {name} must be a dict whose keys are strings")
        parts = (part for target in self.names.values() for part in Part.listed(target))
        if not all(isinstance(part, Part) and isinstance(part.name, str) for part in parts):
            raise PluginError("each of a Conversion's names must be a string or None, or Parts")
        if isinstance(self.ignored, str) or not all(isinstance(p, str) for p in self.ignored):
            raise PluginError("a Conversion's ignored must be a list of patterns")
        if not all(map(callable, self.transforms.values())):
            raise PluginError("each of a Conversion's transforms must be a function")
        for name, values in self.vectors.items():
            numbers = (isinstance(value, Real) and math.fabs(value) < 1e38 for value in values)
            if not len(values) or not all(numbers):
                raise ModelError(f"the vector {name} must be a sequence of finite numbers")
        if self.pairing not in ("adjacent", "halves"):
            raise PluginError(f"pairing must be 'adjacent' or 'halves', not {self.pairing!r}")
