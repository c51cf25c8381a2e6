"""The nodes of a graph. Each holds one row of `width` floats for each token."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from nopal.files import Tensor
from nopal.graph.rope import Rope

Floats = NDArray[np.float32]
T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[T]) -> type[T]:
    """Values are compared by identity, so hashing one never walks the graph."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@node
class Value:
    """An immutable result of an op. Plugins make these with `ops`, and may read `width`."""

    inputs: tuple["Value", ...]
    width: int

    def __repr__(self) -> str:
        return f"<{type(self).__name__} value, {self.width} wide>"


@node
class Embed(Value):
    weight: Tensor


@node
class Linear(Value):
    weight: Tensor
    bias: Tensor | None


@node
class RmsNorm(Value):
    weight: Tensor
    eps: float


@node
class Rotate(Value):
    rope: Rope
    head_size: int


@node
class Attend(Value):
    head_size: int
    scale: float
    window: int
    softcap: float

    @property
    def kv_heads(self) -> int:
        return self.inputs[1].width // self.head_size


@node
class Activate(Value):
    function: str


@node
class Add(Value):
    pass


@node
class Mul(Value):
    pass


@node
class Scale(Value):
    factor: float


@node
class Custom(Value):
    function: Callable[..., Any]
    constants: tuple[Floats, ...]
    address: int
    native: object  # what `address` came from, kept so that its library stays loaded
    origin: str  # the plugin and hook, for messages


def ordered(outputs: Iterable[Value]) -> list[Value]:
    """Every value that the outputs need, each after its inputs."""
    order: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, ready = stack.pop()
        if ready:
            order[value] = None
        elif value not in order:
            stack.append((value, True))
            stack.extend((source, False) for source in reversed(value.inputs))
    return list(order)
