"""What a hook is given: the model's tensors by role, and the other hooks."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from nopal.errors import ModelError
from nopal.files import ModelFile, Tensor
from nopal.graph import ops, values
from nopal.graph.config import Config
from nopal.graph.rope import Rope
from nopal.graph.values import Value

Stage = tuple[int | None, str]  # a layer's index, or None outside the layers; and a name


@dataclass
class Build:
    """The state that the scopes of one graph share."""

    file: ModelFile
    config: Config
    names: Mapping[str, str]
    fused: Mapping[str, Mapping[str, range]]
    call: Callable[..., Any]
    origins: Mapping[tuple[str, str], str]
    used: dict[str, set[range]] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    stages: dict[Stage, Value] = field(default_factory=dict)
    shared: dict[Any, Value] = field(default_factory=dict)

    def holds(self, tensor: Tensor) -> bool:
        own = self.file.tensors.get(tensor.name)
        return own is not None and own._shard is tensor._shard

    def apply_scales(self, *outputs: Value) -> None:
        """Give each matrix the `.scale` that lies beside it, unless a hook has asked for that.

        Only the finished graph shows which those are, and nothing has read its values yet.
        """
        asked, tensors = set(self.used), self.file.tensors
        for value in values.ordered(outputs):
            if not isinstance(value, values.Weighted) or not self.holds(value.weight):
                continue
            stem = value.weight.name.removesuffix(".weight")
            scales = tensors.get(f"{stem}.scale")
            if scales is not None and scales.name not in asked:
                count = math.prod(tensors[value.weight.name].shape[:-2])
                if scales.shape != (count,) or math.prod(value.weight.shape[:-2]) != count:
                    raise ModelError(
                        f"the tensor {scales.name} has shape {scales.shape}; expected one value "
                        f"for each matrix of {value.weight.name}, used as {value.weight.shape}"
                    )
                object.__setattr__(value, "scales", scales)
                self.used[scales.name] = {range(count)}
            if unneeded := tensors.get(f"{stem}.input_scale"):  # for activations of four bits
                self.used[unneeded.name] = {range(unneeded.shape[0])}
                self.ignored.add(unneeded.name)


class Scope:
    """The model as its hooks see it. Every tensor in the file must be asked for, or ignored.

    `shared` is one dict for the whole graph, where a hook can leave a value for a later layer.
    """

    def __init__(self, build: Build, index: int | None = None) -> None:
        self._build = build
        self._index = index
        self.file = build.file
        self.config = build.config if index is None else build.config.for_layer(index)
        self.shared = build.shared

    def layer(self, index: int) -> "Layer":
        """The layer of that number, which may lie past those that the model runs."""
        return Layer(self._build, index)

    def has(self, role: str, part: str = "weight") -> bool:
        return self._locate(role, part)[0] in self.file.tensors

    def tensor(
        self, role: str, shape: tuple[int, ...] | None = None, part: str = "weight"
    ) -> Tensor:
        """The role's weight, or another part: "bias", or "" for a name that has no ending.

        It is an error if it is missing or not of `shape`.
        """
        name, rows, total = self._locate(role, part)
        if name not in self.file.tensors:
            raise ModelError(f"{self.file.path} lacks the tensor {name}{self._namer(role)}")
        whole = self.file.tensors[name]
        if rows is not None and whole.shape[0] != total:
            raise ModelError(
                f"the tensor {name} has shape {whole.shape}, but {self._splitter(role)} splits "
                f"it into {total} rows"
            )
        found = whole if rows is None else whole.rows(rows.start, rows.stop)
        if shape is not None and found.shape != tuple(shape):
            piece = "" if rows is None else f" where {self._splitter(role)} puts {role!r}"
            raise ModelError(f"the tensor {name} has shape {found.shape}{piece}; expected {shape}")
        self._build.used.setdefault(name, set()).add(rows or range(whole.shape[0]))
        return found

    def ignore(self, role: str, part: str = "weight") -> None:
        """Allow a tensor that the file may have and the model does not need."""
        if self.has(role, part):
            self._build.ignored.add(self.tensor(role, part=part).name)

    def ignore_layers(self, indices: range) -> None:
        """Allow every tensor of layers that do not run, such as those that guess further tokens."""
        for name in self.file.tensors:
            if (found := re.match(r"blk\.(\d{1,9})\.", name)) and int(found[1]) in indices:
                self.ignore(name, "")

    def linear(
        self, x: Value, role: str, rows: int | None = None, *, indices: Value | None = None
    ) -> Value:
        """Project x with the role's weight, and its bias if the file has one.

        With `indices`, the weight is a stack, as in `ops.linear`.
        """
        weight = self.tensor(role)
        if rows == 1 and weight.shape == (x.width,):  # files store a matrix of one row so
            weight = replace(weight, shape=(1, x.width))
        elif rows is not None:
            plain = (rows, x.width)
            self.tensor(role, (weight.shape[0], rows, weight.shape[-1]) if indices else plain)
        return ops.linear(x, weight, self._bias(role), indices=indices)

    def linears(self, x: Value, role: str, sizes: Sequence[int]) -> tuple[Value, ...]:
        """Project x with a weight that holds several matrices, of these numbers of rows."""
        weight = self.tensor(role, (sum(sizes), x.width))
        bias = self._bias(role, (sum(sizes),))
        parts = [(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        return tuple(ops.linear(x, weight.rows(*p), bias and bias.rows(*p)) for p in parts)

    def norm(self, x: Value, role: str, width: int | None = None) -> Value:
        """RMS-normalize x with the role's weight: as a whole, or in heads of `width`."""
        return ops.rms_norm(x, self.tensor(role, (width or x.width,)), self.config.norm_eps)

    def layer_norm(self, x: Value, role: str, width: int | None = None) -> Value:
        """As `norm`, but a LayerNorm, with the role's bias if the file has one."""
        weight = self.tensor(role, (width or x.width,))
        return ops.layer_norm(x, weight, self._bias(role), self.config.norm_eps)

    def _bias(self, role: str, shape: tuple[int, ...] | None = None) -> Tensor | None:
        return self.tensor(role, shape, "bias") if self.has(role, "bias") else None

    def _holder(self, role: str) -> str | None:
        """The role of the fused tensor that holds this one."""
        return next((holder for holder, parts in self._build.fused.items() if role in parts), None)

    def _splitter(self, role: str) -> str:
        plugin = self._build.origins["fused_weights", self._holder(role) or role]
        return f"the hook 'fused_weights' of plugin {plugin!r}"

    def _namer(self, role: str) -> str:
        plugin = self._build.origins.get(("tensor_names", self._holder(role) or role), "core")
        return "" if plugin == "core" else f", named by the hook 'tensor_names' of {plugin!r}"

    def _locate(self, role: str, part: str) -> tuple[str, range | None, int]:
        """The GGUF name that holds the role; if it is fused, its rows and the total too."""
        if (holder := self._holder(role)) is None:
            return self._name(role, part), None, 0
        parts = self._build.fused[holder]
        return self._name(holder, part), parts[role], max(rows.stop for rows in parts.values())

    def _name(self, role: str, part: str) -> str:
        name = self._build.names.get(role, role).replace("{layer}", str(self._index))
        return f"{name}.{part}" if part else name

    def _answer(self, hook: str, **arguments: Any) -> Value:
        value: Value = self._build.call(hook, **arguments)
        self._build.stages[self._index, hook] = value
        return value


class Layer(Scope):
    """One layer. A method with the name of a hook calls that hook, whoever answers it."""

    def __init__(self, build: Build, index: int) -> None:
        super().__init__(build, index)
        self.index = index

    @cached_property
    def rope(self) -> Rope:
        answer: Rope = self._build.call("rope", layer=self)
        return answer

    @property
    def routed(self) -> bool:
        """Whether it has experts. Any one of their tensors tells, so a missing one is named."""
        return self.has("router") or self.has("down_experts")

    def any_has(self, role: str, part: str = "weight") -> bool:
        """Whether some layer has the tensor. Where all or none do, a missing one is so named."""
        name = self._build.names.get(holder := self._holder(role) or role, holder)
        names = (name.replace("{layer}", str(index)) for index in range(self.config.layers))
        return any(f"{name}.{part}".rstrip(".") in self.file.tensors for name in names)

    def rotate(self, x: Value) -> Value:
        """Apply the layer's RoPE to queries or keys."""
        return ops.rope(x, self.rope, self.config.head_size)

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        *,
        sinks: Tensor | None = None,
        blocks: Value | None = None,
    ) -> Value:
        """`ops.attend`, with the layer's settings from its config."""
        c = self.config
        settings: dict[str, Any] = {
            "scale": c.scale_scores,
            "window": c.window,
            "softcap": c.cap_scores,
            "blocks": blocks,
            "images_both_ways": c.images_both_ways,
        }
        return ops.attend(q, k, v, c.head_size, causal=not c.encoder, sinks=sinks, **settings)

    def gated(self, gate: Value, up: Value) -> Value:
        """The middle of a gated FFN: the config's function of `gate`, times `up`."""
        return ops.mul(ops.activate(gate, self.config.gate_function), up)

    def experts(
        self,
        x: Value,
        indices: Value,
        weights: Value,
        gated: Callable[[Value, Value], Value] | None = None,
    ) -> Value:
        """The weighted sum of the FFNs that `top_k` chose. `gated` replaces the method."""
        if self.has("gate_up_experts"):
            both = self.linear(x, "gate_up_experts", indices=indices)
            gate, up = ops.split(both, [both.width // indices.width // 2] * 2, heads=indices.width)
        else:
            gate, up = (self.linear(x, f"{r}_experts", indices=indices) for r in ("gate", "up"))
        columns = self.tensor("down_experts").shape[-1]
        if gate.width != indices.width * columns:  # one that all shared would fit `linear` too
            raise ModelError(
                f"the tensor {self.tensor('down_experts').name} has {columns} columns, but each "
                f"expert's gate has {gate.width // indices.width} rows"
            )
        inner = (gated or self.gated)(gate, up)
        return ops.weighted_sum(
            self.linear(inner, "down_experts", self.config.hidden, indices=indices), weights
        )

    def shared_expert(self, x: Value) -> Value:
        """The gated FFN that every token takes, beside its chosen experts."""
        inner = self.gated(self.linear(x, "shared_gate"), self.linear(x, "shared_up"))
        return self.linear(inner, "shared_down", self.config.hidden)

    def project_qkv(self, x: Value) -> tuple[Value, Value, Value]:
        q, k, v = self._build.call("project_qkv", x=x, layer=self)
        self._build.stages |= {(self.index, "q"): q, (self.index, "k"): k, (self.index, "v"): v}
        return q, k, v

    def block(self, x: Value) -> Value:
        return self._answer("block", x=x, layer=self)

    def attention(self, x: Value) -> Value:
        self._build.stages[self.index, "attention_input"] = x
        return self._answer("attention", x=x, layer=self)

    def feed_forward(self, x: Value) -> Value:
        self._build.stages[self.index, "feed_forward_input"] = x
        return self._answer("feed_forward", x=x, layer=self)
