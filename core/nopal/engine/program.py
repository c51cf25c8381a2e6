"""Lay stages out as the structs that the C executor reads."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from nopal.engine.layout import KV_TYPES, CacheLayout
from nopal.engine.lowering import Angles, Fused, Gather, lower
from nopal.engine.native import ffi, floats, lib
from nopal.engine.reading import ReadingTrial
from nopal.engine.weights import Weights
from nopal.files import Tensor
from nopal.graph import values
from nopal.graph.values import Value

Fields = dict[str, Any]

_PLAIN: dict[type, str] = {  # the ops that have no settings
    values.Position: "position",
    Gather: "gather",
    values.Merge: "merge",
    values.Add: "add",
    values.Mul: "mul",
    values.Divide: "divide",
    values.Softmax: "softmax",
    values.Sum: "sum",
    values.Greater: "greater",
    values.Mask: "mask",
    values.Repeat: "repeat",
    values.Take: "take",
    values.WeightedSum: "weighted_sum",
}


class Program:
    """What computes some values of a graph. `c` is its np_program.

    `also` are values that follow the outputs in its `results`. With a `layout`, it works on the
    caches of another program, which computes the values that are `known`.
    """

    def __init__(
        self,
        outputs: Sequence[Value],
        weights: Weights,
        kernels: Any,
        kv_type: str,
        *,
        also: Sequence[Value] = (),
        layout: CacheLayout | None = None,
        known: Container[Value] = (),
    ) -> None:
        self.outputs, self.also, self.weights = outputs, also, weights
        self.layout = layout or CacheLayout(values.ordered([*outputs, *also]), kv_type)
        self.stages, results = lower([*outputs, *also], known)
        self.shortlist = np.zeros(0, np.int32)  # the panels that a Shortlist multiplies by
        self._kv_type = kv_type
        self._kept: list[Any] = []  # what the structs point to
        self.slots, sizes = _assign_slots(self.stages, results)
        self.results = [self.slots[value] for value in results]
        self.ops = ffi.new("np_op[]", [self._op(stage) for stage in self.stages])
        fields = {"kernels": kernels, "ops": self.ops, "op_count": len(self.ops), "floats": sizes}
        self.c = ffi.new("np_program *", fields)
        self.reader = ReadingTrial(self.stages, self.ops)
        # The sequence lengths past which some RoPE changes its frequencies.
        ropes = [stage.op.rope for stage in self.stages if isinstance(stage.op, Angles)]
        self.switches = sorted(rope.long_after for rope in ropes if rope.long_frequencies)
        # Whether C can go from one step to the next by itself.
        self.repeatable = not self.layout.state_bytes and not any(
            isinstance(stage.op, values.Custom) and not stage.op.address for stage in self.stages
        )

    def _op(self, stage: Fused) -> Fields:
        name, settings = self._settings(stage)
        return {
            "kind": _constant(name),
            "in": [{} if x is None else self.slots[x][0] for x in stage.inputs],
            "out": self.slots[stage.outputs[0]][0],
        } | ({} if settings is None else {name: settings})

    def _settings(self, stage: Fused) -> tuple[str, Any]:
        """The op's kind, and its member of np_op's union."""
        match op := stage.op:
            case values.Embed():
                return "embed", self._matrix(op, op)
            case values.EmbedNgrams():
                return "embed_ngrams", self._ngrams(op)
            case values.Constant():
                return "constant", self._floats(op.row)
            case values.After():
                return "after", _copied(op, "token")
            case values.Given():
                return "given", _copied(op, "start")
            case values.Linear():
                return "linear", self._linear(stage, op)
            case values.Norm():
                return "norm", self._norm(op)
            case Angles(rope=rope, shift=shift):
                self._kept.append(axes := ffi.new("int32_t[]", rope.axes))
                return "angles", {
                    "axes": axes if rope.axes else ffi.NULL,
                    "frequencies": self._floats(rope.frequencies),
                    "long_frequencies": self._floats(rope.long_frequencies or None),
                    "long_after": rope.long_after,
                    "shift": shift,
                    "magnitude": rope.magnitude,
                }
            case values.Rotate():
                return "rotate", _heads(op.head_size, stage.inputs[1])
            case values.Attend():
                return "attend", self._attend(stage, op)
            case values.ChooseBlocks():
                place = {"table": self.layout.windows.index(0), "offset": self.layout.offsets[op]}
                return "choose_blocks", _copied(op, "head_size", "block") | place
            case values.Conv(weight=weight):
                taps = self.weights.vectors[weight] if isinstance(weight, Tensor) else weight
                return "conv", {
                    "weights": self._floats(np.broadcast_to(taps, (op.width, op.taps)).T),
                    "bias": self._vector(op.bias),
                    "dilation": op.dilation or 1,
                    "taps": op.taps,
                    "function": _constant(stage.function or "identity"),
                    "offset": self.layout.offsets[op],
                }
            case values.Scan():
                rest = {"offset": self.layout.offsets[op], "grouped": bool(op.grouped)}
                return "scan", _copied(op, "key_size", "value_size", "scale") | rest
            case values.Slice():
                return "slice", _copied(op, "start", "size", "period")
            case values.Concat():
                return "concat", _copied(op, "heads")
            case values.TopK():
                return "top_k", {"groups": op.groups or 1}
            case values.Activate():
                return "activate", {"function": _constant(op.function)}
            case values.Scale():
                return "scale", _copied(op, "factor")
            case values.Clamp():
                return "clamp", _copied(op, "low", "high")
            case values.Custom():
                pointers = ffi.new("float *[]", [self._floats(c) for c in op.constants])
                sizes = ffi.new("int64_t[]", [c.size for c in op.constants])
                self._kept += [pointers, sizes]
                return "custom", {
                    "function": ffi.cast("nopal_op *", op.address),
                    "constants": pointers,
                    "sizes": sizes,
                    "count": len(op.constants),
                }
        return _PLAIN[type(op)], None

    def _linear(self, stage: Fused, op: values.Linear) -> Fields:
        outputs = stage.outputs * 2 if stage.function else stage.outputs
        return {
            "matrices": [
                self._matrix(matrix, out) | {"bias": self._vector(matrix.bias)}
                for matrix, out in zip(stage.matrices, outputs, strict=False)
            ],
            "count": len(stage.matrices),
            "columns": op.weight.shape[-1],
            "function": _constant(stage.function or "identity"),
            "experts": op.weight.shape[0] if op.chosen else 0,
            "factor": stage.factor,
            "norm": self._norm(stage.norm) if stage.norm else {},
        }

    def _matrix(self, op: values.Weighted, out: Value) -> Fields:
        own = {"out": self.slots[out][0], "scales": self._vector(op.scales)}
        if isinstance(op, values.Shortlist):
            self.shortlist = np.arange(op.width // lib.NP_PANEL, dtype=np.int32)
            own |= {"rows": op.width, "panels": ffi.from_buffer("int32_t[]", self.shortlist)}
        return self.weights.matrix(op.weight) | own

    def _ngrams(self, op: values.EmbedNgrams) -> Fields:
        arrays = _copied(op, "multipliers", "orders", "offsets", "sizes")  # which `op` keeps alive
        return {name: ffi.from_buffer("int64_t[]", array) for name, array in arrays.items()} | {
            "table": self._matrix(op, op),
            "heads": len(op.orders),
            "longest": len(op.multipliers),
            "boundary": op.boundary,
            "offset": self.layout.offsets[op],
        }

    def _norm(self, op: values.Norm) -> Fields:
        vectors = {"weight": self._vector(op.weight), "bias": self._vector(op.bias)}
        return _copied(op, "size", "centre", "separate", "eps") | vectors

    def _attend(self, stage: Fused, op: values.Attend) -> Fields:
        fields = _copied(op, "kv_heads", "window", "causal", "scale", "softcap")
        fields |= _copied(op, "value_size", "viewed", "both_ways")
        fields["block"] = op.blocks.block if op.blocks else 0
        fields["only_stores"] = isinstance(op, values.Store)
        fields |= {"heads": _heads(op.head_size, stage.inputs[3]), "sinks": self._vector(op.sinks)}
        if not op.causal:
            return fields | {"kv_type": lib.NP_F16}
        return fields | {
            "kv_type": KV_TYPES[self._kv_type],
            "table": self.layout.windows.index(op.window),
            "offset": self.layout.offsets[op.source or op],
        }

    def _vector(self, tensor: Tensor | None) -> Any:
        return self._floats(tensor and self.weights.vectors[tensor])

    def _floats(self, numbers: Any) -> Any:
        if numbers is None:
            return ffi.NULL
        self._kept.append(floats(np.ascontiguousarray(numbers, np.float32)))
        return self._kept[-1]


def _constant(name: str) -> int:
    return int(getattr(lib, f"NP_{name.upper()}"))


def _copied(op: Value, *names: str) -> Fields:
    return {name: getattr(op, name) for name in names}


def _heads(size: int, angles: Value | None) -> Fields:
    if isinstance(angles, Gather):
        angles = angles.inputs[0]
    halves = isinstance(angles, Angles) and angles.rope.pairing == "halves"
    return {"head_size": size, "halves": halves}


def _assign_slots(
    stages: list[Fused], results: Sequence[Value]
) -> tuple[dict[Value, Any], list[int]]:
    """Give each value an np_slot, reusing those of values that are dead. Also the rows' sizes."""
    last_use = {x: stage for stage in stages for x in stage.inputs if x is not None}
    for value in results:
        last_use.pop(value, None)
    free: dict[tuple[int, bool], list[Any]] = defaultdict(list)
    slots: dict[Value, Any] = {}
    sizes = [0, 0]
    for stage in stages:
        for value in stage.outputs:
            if spare := free[value.width, stage.wanted]:
                slots[value] = spare.pop()
            else:
                slot = {"offset": sizes[stage.wanted], "width": value.width, "wanted": stage.wanted}
                slots[value] = ffi.new("np_slot *", slot)
                sizes[stage.wanted] += -(-value.width // 16) * 16  # keeps each on a cache line
        for source in dict.fromkeys(stage.inputs):
            if source is not None and last_use.get(source) is stage:
                free[source.width, bool(slots[source].wanted)].append(slots[source])
    return slots, sizes
