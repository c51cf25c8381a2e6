"""Lay stages out as the structs that the C executor reads."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nopal.engine.lowering import Angles, Stage, lower
from nopal.engine.native import ffi, floats, lib
from nopal.engine.weights import Weights, kernel_type
from nopal.graph import values
from nopal.graph.values import Value

KV_TYPES: dict[str, int] = {"f16": lib.NP_F16, "q8_0": lib.NP_Q8_0}
_KINDS: dict[type, int] = {
    values.Embed: lib.NP_EMBED,
    values.Linear: lib.NP_LINEAR,
    values.RmsNorm: lib.NP_RMS_NORM,
    Angles: lib.NP_ANGLES,
    values.Rotate: lib.NP_ROTATE,
    values.Attend: lib.NP_ATTEND,
    values.Activate: lib.NP_ACTIVATE,
    values.Add: lib.NP_ADD,
    values.Mul: lib.NP_MUL,
    values.Scale: lib.NP_SCALE,
    values.Custom: lib.NP_CUSTOM,
}


def page_bytes(graph: Sequence[Value], kv_type: str) -> int:
    """The size of one page of these values' KV cache."""
    return sum(
        lib.np_cache_bytes(KV_TYPES[kv_type], value.kv_heads, value.head_size)
        for value in graph
        if isinstance(value, values.Attend)
    )


class Program:
    """What computes some values of a graph. `c` is its np_program."""

    def __init__(
        self, outputs: Sequence[Value], weights: Weights, kernels: Any, kv_type: str
    ) -> None:
        self.outputs = outputs
        self.stages = lower(outputs)
        self.page_bytes = 0
        self._weights = weights
        self._kv_type = kv_type
        self._kept: list[Any] = []  # what the structs point to
        self.slots, sizes = _assign_slots(self.stages, outputs)
        self.ops = ffi.new("np_op[]", [self._op(stage) for stage in self.stages])
        self.c = ffi.new(
            "np_program *", [kernels, self.ops, len(self.stages), KV_TYPES[kv_type], sizes]
        )
        # The sequence lengths past which some RoPE changes its frequencies.
        ropes = [stage.op.rope for stage in self.stages if isinstance(stage.op, Angles)]
        self.switches = sorted(rope.long_after for rope in ropes if rope.long_frequencies)

    def time_stages(self) -> Any:
        """Start keeping each stage's total seconds, and return that array."""
        if not self.c.seconds:
            self._seconds = self.c.seconds = ffi.new("double[]", len(self.stages))
        return self._seconds

    def _op(self, stage: Stage) -> dict[str, Any]:
        op: dict[str, Any] = {
            "kind": _KINDS[type(stage.op)],
            "tail": stage.tail,
            "in": [{} if x is None else self.slots[x][0] for x in stage.inputs],
            "out": self.slots[stage.outputs[0]][0],
        }
        if stage.norm is not None:
            weight = stage.norm.weight
            op |= {"norm": self._weights.vector(weight), "norm_width": weight.shape[0]}
            op["eps"] = stage.norm.eps
        for source in stage.inputs:
            if isinstance(source, Angles):
                op["halves"] = source.rope.pairing == "halves"
        return op | self._particulars(stage)

    def _particulars(self, stage: Stage) -> dict[str, Any]:
        match stage.op:
            case values.Embed() as embed:
                return {"matrices": [self._matrix(embed, embed)]}
            case values.Linear():
                outputs = stage.outputs * 2 if stage.gate else stage.outputs
                matrices = list(map(self._matrix, stage.matrices, outputs))
                function = _function(stage.gate or "identity")
                return {"matrices": matrices, "matrix_count": len(matrices), "function": function}
            case Angles(rope=rope):
                long = self._floats(rope.long_frequencies) if rope.long_frequencies else ffi.NULL
                return {
                    "frequencies": self._floats(rope.frequencies),
                    "long_frequencies": long,
                    "long_after": rope.long_after,
                    "factor": rope.magnitude,
                }
            case values.Rotate(head_size=head_size):
                return {"head_size": head_size}
            case values.Attend() as attend:
                offset = self.page_bytes
                self.page_bytes += page_bytes([attend], self._kv_type)
                return {
                    "head_size": attend.head_size,
                    "factor": attend.scale,
                    "window": attend.window,
                    "softcap": attend.softcap,
                    "cache_offset": offset,
                }
            case values.Activate(function=name):
                return {"function": _function(name)}
            case values.Scale(factor=factor):
                return {"factor": factor}
            case values.Custom(constants=constants, address=address):
                pointers = ffi.new("float *[]", [self._floats(c) for c in constants])
                sizes = ffi.new("int64_t[]", [c.size for c in constants])
                self._kept += [pointers, sizes]
                return {
                    "custom": ffi.cast("nopal_op *", address),
                    "constants": pointers,
                    "constant_sizes": sizes,
                    "constant_count": len(constants),
                }
        return {}

    def _matrix(self, source: values.Linear | values.Embed, out: Value) -> dict[str, Any]:
        return {
            "panels": self._weights.panels(source.weight),
            "bias": self._weights.vector(getattr(source, "bias", None)),
            "type": kernel_type(source.weight),
            "rows": source.weight.shape[0],
            "out": self.slots[out][0],
        }

    def _floats(self, numbers: Any) -> Any:
        self._kept.append(floats(np.ascontiguousarray(numbers, np.float32)))
        return self._kept[-1]


def _function(name: str) -> int:
    return int(getattr(lib, f"NP_{name.upper()}"))


def _assign_slots(
    stages: list[Stage], outputs: Sequence[Value]
) -> tuple[dict[Value, Any], list[int]]:
    """Give each value an np_slot, reusing those of values that are dead. Also the rows' sizes."""
    last_use = {x: stage for stage in stages for x in stage.inputs if x is not None}
    for value in outputs:
        last_use.pop(value, None)
    free: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    slots: dict[Value, Any] = {}
    sizes = [0, 0]
    for stage in stages:
        for value in stage.outputs:
            if spare := free[value.width, stage.tail]:
                slots[value] = spare.pop()
            else:
                slots[value] = ffi.new("np_slot *", [sizes[stage.tail], value.width, stage.tail])
                sizes[stage.tail] += -(-value.width // 16) * 16  # keeps each on a cache line
        for source in dict.fromkeys(stage.inputs):
            if source is not None and last_use.get(source) is stage:
                free[source.width, bool(slots[source].tail)].append(slots[source])
    return slots, sizes
