"""Fuse a graph's values into the stages that the C executor runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nopal.graph import values
from nopal.graph.rope import Rope
from nopal.graph.values import Value

MAX_MATRICES = 3


@values.node
class Angles(Value):
    """Each token's cosines and sines, made once for all the layers that share a RoPE."""

    rope: Rope


@dataclass(eq=False)
class Stage:
    """One op of the executor. `inputs` are in the positions that np_op in api.h gives them."""

    op: Value
    inputs: list[Value | None]
    outputs: list[Value]
    tail: bool  # no later token depends on it, so it runs only for tokens whose output is wanted
    matrices: tuple[values.Linear, ...] = ()
    norm: values.RmsNorm | None = None
    gate: str | None = None  # the activation, if the result is gate(first matrix) * second

    def describe(self) -> str:
        """The ops that were fused into this stage, in order."""
        if isinstance(self.op, values.Attend):
            return "rope + cache + attend" if self.inputs[3] else "cache + attend"
        if not self.matrices:
            spelt: dict[type, str] = {values.RmsNorm: "rms_norm", values.Rotate: "rope"}
            return spelt.get(type(self.op), type(self.op).__name__.lower())
        names = (m.weight.name.removesuffix(".weight").split(".")[-1] for m in self.matrices)
        roles = ", ".join(dict.fromkeys(names))
        parts = [
            self.norm and "rms_norm",
            f"linear({roles})",
            self.gate and f"{self.gate} + mul",
            self.inputs[1] and "add",
        ]
        return " + ".join(part for part in parts if isinstance(part, str))


def lower(outputs: Sequence[Value]) -> list[Stage]:
    """The stages that compute the outputs, in the order to run them."""
    return _Lowering(outputs).stages()


class _Lowering:
    def __init__(self, outputs: Sequence[Value]) -> None:
        self.order = values.ordered(outputs)
        self.users: dict[Value, list[Value | None]] = defaultdict(list)
        for value in self.order:
            for source in value.inputs:
                self.users[source].append(value)
        for value in outputs:
            self.users[value].append(None)
        cached = [x for v in self.order if isinstance(v, values.Attend) for x in v.inputs[1:]]
        self.for_every_token = set(values.ordered(cached))
        self.absorbed: set[Value] = set()
        self.angles: dict[Rope, Angles] = {}

    def stages(self) -> list[Stage]:
        # Users come first, so that a value is absorbed before it can become a stage.
        backwards = [self.stage(v) for v in reversed(self.order) if v not in self.absorbed]
        tables = [Stage(table, [], [table], tail=False) for table in self.angles.values()]
        return tables + _share_inputs(backwards[::-1])

    def stage(self, value: Value) -> Stage:
        tail = value not in self.for_every_token
        match value:
            case values.Linear():
                return self.linear(value, tail, value)
            case values.Add(inputs=(a, b)):
                for product, residual in ((b, a), (a, b)):
                    if isinstance(product, values.Linear) and self.absorb(product):
                        return self.linear(value, tail, product, residual=residual)
            case values.Mul(inputs=(a, b)):
                for pair in ((a, b), (b, a)):
                    match pair:
                        case (
                            values.Activate(inputs=(values.Linear() as gate,)) as activated,
                            values.Linear() as up,
                        ) if gate.inputs == up.inputs and self.absorb(activated, gate, up):
                            return self.linear(value, tail, gate, up, gate=activated.function)
            case values.Attend(inputs=(values.Rotate() as q, values.Rotate() as k, v)) if (
                q.rope == k.rope
                and q.head_size == k.head_size == value.head_size
                and self.absorb(q, k)
            ):
                return Stage(value, [*q.inputs, *k.inputs, v, self.table(q.rope)], [value], tail)
            case values.Attend():
                return Stage(value, [*value.inputs, None], [value], tail)
            case values.Rotate():
                return Stage(value, [*value.inputs, self.table(value.rope)], [value], tail)
            case values.RmsNorm():
                return Stage(value, [*value.inputs], [value], tail, norm=value)
        return Stage(value, [*value.inputs], [value], tail)

    def absorb(self, *parts: Value) -> bool:
        """Take the values into the stage being made, unless something else needs one of them."""
        private = all(len(self.users[part]) == 1 for part in parts)
        if private:
            self.absorbed.update(parts)
        return private

    def linear(
        self,
        result: Value,
        tail: bool,
        *matrices: values.Linear,
        residual: Value | None = None,
        gate: str | None = None,
    ) -> Stage:
        x = matrices[0].inputs[0]
        norm: values.RmsNorm | None = None
        if isinstance(x, values.RmsNorm) and all(
            isinstance(user, values.Linear) for user in self.users[x]
        ):
            self.absorbed.add(x)
            norm = x
            x = x.inputs[0]
        return Stage(matrices[0], [x, residual], [result], tail, matrices, norm, gate)

    def table(self, rope: Rope) -> Angles:
        return self.angles.setdefault(rope, Angles((), rope.width, rope))


def _share_inputs(stages: list[Stage]) -> list[Stage]:
    """Join plain products of one input, such as Q, K and V, so that it is quantized once."""
    joined: list[Stage] = []
    open_groups: dict[tuple[Value, bool], Stage] = {}
    for stage in stages:
        if stage.matrices and not stage.gate and stage.inputs[1] is None:
            key = (stage.op.inputs[0], stage.tail)
            group = open_groups.get(key)
            if group is not None and len(group.matrices) < MAX_MATRICES:
                group.matrices += stage.matrices
                group.outputs += stage.outputs
                continue
            open_groups[key] = stage
        joined.append(stage)
    return joined
