"""Fuse a graph's values into the stages that the C executor runs."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from nopal.graph import values
from nopal.graph.rope import Rope
from nopal.graph.values import Value

MAX_MATRICES = 4  # NP_MATRICES in api.h
_CACHED = (1, 2, 3)  # the places of keys, values and their angles among a stage's inputs


@values.node
class Angles(Value):
    """Each token's cosines and sines, made once for all the layers that share a RoPE."""

    rope: Rope
    shift: int


@values.node
class Gather(Value):
    """The wanted tokens' rows of a value that was computed for every token."""


@dataclass(eq=False)
class Fused:
    """One stage of the executor. `inputs` are in the positions that np_op in api.h gives them."""

    op: Value
    inputs: list[Value | None]
    outputs: list[Value]
    wanted: bool = False  # no later token depends on it, so it runs only for the wanted rows
    matrices: tuple[values.Linear, ...] = ()
    norm: values.Norm | None = None
    function: str | None = None  # applied to the op; a second matrix's product multiplies that
    factor: float = 1.0  # which scales a product before the residual is added

    def describe(self) -> str:
        """The ops that were fused into this stage, in order."""
        name = self.op.describe()[0]
        if isinstance(self.op, values.Attend):
            parts = [self.inputs[3] and "rope", self.op.causal and self.inputs[1] and "cache", name]
        elif self.matrices:
            names = (m.weight.name.removesuffix(".weight").split(".")[-1] for m in self.matrices)
            parts = [
                self.norm and self.norm.describe()[0],
                f"linear({', '.join(dict.fromkeys(names))})",
                self.function,
                self.function and len(self.matrices) == 2 and "mul",
                self.factor != 1 and "scale",
                self.inputs[1] and "add",
            ]
        else:
            parts = [name, self.function]
        return " + ".join(part for part in parts if isinstance(part, str))


def lower(
    outputs: Sequence[Value], known: Container[Value] = ()
) -> tuple[list[Fused], list[Value]]:
    """The stages in the order to run them, and the values that hold the outputs' wanted rows.

    Another program computes those that are `known`, and this one may read their caches.
    """
    return _with_gathers(_Lowering(outputs, known).stages(), outputs)


class _Lowering:
    def __init__(self, outputs: Sequence[Value], known: Container[Value]) -> None:
        self.order = values.ordered(outputs, known)
        self.users: dict[Value, list[Value | None]] = defaultdict(list)
        remembered: list[Value] = []
        for value in self.order:
            for source in _operands(value):
                self.users[source].append(value)
            remembered += value.remembered
        for value in outputs:
            self.users[value].append(None)
        self.for_every_token = set(values.ordered(remembered, known))
        self.absorbed: set[Value] = set()
        self.angles: dict[tuple[Rope, int], Angles] = {}

    def stages(self) -> list[Fused]:
        # Users come first, so that a value is absorbed before it can become a stage.
        backwards = [
            replace(self.stage(value), wanted=value not in self.for_every_token)
            for value in reversed(self.order)
            if value not in self.absorbed
        ]
        tables = [Fused(table, [], [table]) for table in self.angles.values()]
        return tables + _share_inputs(backwards[::-1])

    def stage(self, value: Value) -> Fused:
        match value:
            case values.Linear():
                return self.linear(value, value)
            case values.Scale(inputs=(values.Linear() as product,)) if self.absorb(product):
                return replace(self.linear(value, product), factor=value.factor)
            case values.Activate(inputs=(values.Linear() as product,)) if self.absorb(product):
                return replace(self.linear(value, product), function=value.function)
            case values.Activate(inputs=(values.Conv() as conv,)) if (
                value in self.for_every_token and self.absorb(conv)
            ):
                return Fused(conv, [*conv.inputs], [value], function=value.function)
            case values.Add(inputs=(a, b)) if a.width == b.width:
                for branch, residual in ((b, a), (a, b)):
                    match branch:
                        case values.Linear() if self.absorb(branch):
                            return self.linear(value, branch, residual=residual)
                        case values.Scale(inputs=(values.Linear() as product,)) if self.absorb(
                            branch, product
                        ):
                            fused = self.linear(value, product, residual=residual)
                            return replace(fused, factor=branch.factor)
            case values.Mul(inputs=(a, b)) if a.width == b.width:
                for pair in ((a, b), (b, a)):
                    match pair:
                        case (
                            values.Activate(inputs=(values.Linear() as gate,)) as activated,
                            values.Linear() as up,
                        ) if (
                            gate.inputs == up.inputs
                            and gate.weight.shape == up.weight.shape
                            and self.absorb(activated, gate, up)
                        ):
                            return replace(
                                self.linear(value, gate, up), function=activated.function
                            )
            case values.Attend():
                return self.attend(value)
            case values.Rotate():
                return Fused(value, [*value.inputs, self.table(value)], [value])
        return Fused(value, [*value.inputs], [value])

    def absorb(self, *parts: Value) -> bool:
        """Take the values into the stage being made, unless something else needs one of them."""
        private = all(len(self.users[part]) == 1 for part in parts)
        if private:
            self.absorbed.update(parts)
        return private

    def attend(self, value: values.Attend) -> Fused:
        operands = _operands(value)[: -1 if value.blocks else None]
        inputs: list[Value | None] = [*operands, None, None, None][:4]
        inputs.append(value.blocks)
        turned = [x for x in operands[:2] if isinstance(x, values.Rotate)]
        if (
            len(turned) == len(operands[:2])
            and all(
                (x.rope, x.shift, x.head_size) == (turned[0].rope, turned[0].shift, value.head_size)
                for x in turned
            )
            and self.absorb(*turned)
        ):
            inputs[: len(turned)] = [x.inputs[0] for x in turned]
            inputs[3] = self.table(turned[0])
        return Fused(value, inputs, [value])

    def linear(
        self, result: Value, *matrices: values.Linear, residual: Value | None = None
    ) -> Fused:
        x, *choices = matrices[0].inputs
        norm: values.Norm | None = None
        if isinstance(x, values.Norm) and all(
            isinstance(user, values.Linear) and user.weight.shape[-1] == x.width
            for user in self.users[x]
        ):
            self.absorbed.add(x)
            norm = x
            x = x.inputs[0]
        return Fused(matrices[0], [x, residual, *choices], [result], False, matrices, norm)

    def table(self, turn: values.Rotate) -> Angles:
        key = turn.rope, turn.shift or 0
        return self.angles.setdefault(key, Angles((), turn.rope.width, *key))


def _operands(value: Value) -> tuple[Value, ...]:
    """Attention that is not causal keeps no cache, so it cannot read its source's."""
    if isinstance(value, values.Attend) and not value.causal:
        return (value.inputs[0], *value.keys_and_values)
    return value.inputs


def _share_inputs(stages: list[Fused]) -> list[Fused]:
    """Join plain products of one input, such as Q, K and V, so that it is quantized once."""
    joined: list[Fused] = []
    open_groups: dict[object, Fused] = {}
    for stage in stages:
        if stage.matrices and not stage.function and stage.factor == 1 and not stage.inputs[1]:
            key = (stage.op.inputs, stage.matrices[0].weight.shape[-1], stage.wanted)
            group = open_groups.get(key)
            if group is not None and len(group.matrices) < MAX_MATRICES:
                group.matrices += stage.matrices
                group.outputs += stage.outputs
                continue
            open_groups[key] = stage
        joined.append(stage)
    return joined


def _with_gathers(stages: list[Fused], outputs: Sequence[Value]) -> tuple[list[Fused], list[Value]]:
    ordered: list[Fused] = []
    rows = {value: value for stage in stages if stage.wanted for value in stage.outputs}

    def wanted_rows(value: Value) -> Value:
        if value not in rows:
            rows[value] = gather = Gather((value,), value.width)
            ordered.append(Fused(gather, [value], [gather], wanted=True))
        return rows[value]

    for stage in stages:
        if stage.wanted and not isinstance(stage.op, values.Merge):
            stage.inputs = [
                x if x is None or (stage.op.mixes_tokens and place in _CACHED) else wanted_rows(x)
                for place, x in enumerate(stage.inputs)
            ]
        ordered.append(stage)
    return ordered, [wanted_rows(value) for value in outputs]
