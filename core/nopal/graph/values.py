"""The nodes of a graph. Each holds one row of `width` floats for each token."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from nopal.files import Tensor
from nopal.graph.rope import Rope

Floats = NDArray[np.float32]
T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def node(cls: type[T]) -> type[T]:
    """Values are compared by identity, so hashing one never walks the graph.

    Their numbers and descriptions identify a saved session's cache. So a setting that most graphs
    do without is None in those, and is left out of `describe`. One that only images feel has
    `repr=False`.
    """
    return dataclass(frozen=True, eq=False, repr=False)(cls)


@node
class Value:
    """An immutable result of an op. Plugins make these with `ops`, and may read `width`."""

    inputs: tuple["Value", ...]
    width: int
    mixes_tokens: ClassVar[bool] = False  # whether a token's row depends on other tokens' rows

    @property
    def needs(self) -> tuple["Value", ...]:
        """What must have run before this."""
        return self.inputs

    @property
    def remembered(self) -> tuple["Value", ...]:
        """What must be computed for every token, since later tokens depend on it."""
        return ()

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        """The tensors that it reads in their own type."""
        return ()

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        """The small tensors that it reads as float32."""
        return ()

    def describe(self) -> tuple[str, str]:
        """The op's name in `nopal.plugin.ops`, and its settings."""
        return type(self).__name__.lower(), ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} value, {self.width} wide>"


def _present(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in tensors if tensor is not None)


@node
class Constant(Value):
    """The same row for every token."""

    row: Floats
    name: str  # of the tensor that it was read from, if any

    def describe(self) -> tuple[str, str]:
        return "constant", self.name or (f"{self.row[0]:g}" if self.width == 1 else "")


@node
class Position(Value):
    """One wide: the token's place in its sequence, from 0."""


@node
class After(Value):
    """One wide: 1 if `token` comes earlier in the text, which a step holds whole; else 0."""

    token: int

    def describe(self) -> tuple[str, str]:
        return "after", f"token {self.token}"


@node
class Given(Value):
    """The input; but for a token that comes with a row, such as an image's, that from `start`."""

    start: int

    def describe(self) -> tuple[str, str]:
        return "with_images", f"from column {self.start}" if self.start else ""


@node
class Merge(Value):
    """The rows of each run of tokens, side by side. So it has fewer rows than its input."""

    @property
    def remembered(self) -> tuple[Value, ...]:
        return self.inputs


@node
class Weighted(Value):
    """An op on a matrix, or on a stack of them. `scales` has a factor on each one's weights."""

    weight: Tensor
    scales: Tensor | None = field(default=None, kw_only=True)

    @property
    def matrices(self) -> tuple[Tensor, ...]:
        return (self.weight,)

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return _present(self.scales)


@node
class Embed(Weighted):
    """A row of `weight`: the token's, or the one that a one-wide input names.

    That index is cut to a whole number and held within the table. NaN counts as 0.
    """

    def describe(self) -> tuple[str, str]:
        return "embed", f"{self.weight.name} {self.weight.type.name}"


@node
class EmbedNgrams(Weighted):
    """A row of `weight` for each head, chosen by the last `orders[head]` ids.

    Their hash is the XOR of id * multiplier, the token's own first, in unsigned 64-bit integers.
    The row is offsets[head] + hash % sizes[head]. Earlier ids are read as `boundary` from the
    nearest that is one, and before the text.
    """

    multipliers: NDArray[np.int64]
    orders: NDArray[np.int64]
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    boundary: int
    mixes_tokens: ClassVar[bool] = True

    @property
    def remembered(self) -> tuple[Value, ...]:
        return (self,)

    def describe(self) -> tuple[str, str]:
        heads = f"{len(self.orders)} heads of up to {len(self.multipliers)} ids"
        return "embed_ngrams", f"{self.weight.name} {self.weight.type.name}, {heads}"


@node
class Linear(Weighted):
    """inputs[0] @ weight.T + bias.

    With a TopK as its second input, `weight` is a stack (experts, rows, columns), `bias` is
    (experts, rows), and the result is a block of `rows` for each index. The first input is then
    one block of `columns` that all share, or one for each. A Constant that counts from 0 in its
    place gives each head its own matrix.
    """

    bias: Tensor | None

    @property
    def chosen(self) -> int:
        """How many matrices of the stack a token uses; 0 for a plain matrix."""
        return self.inputs[1].width if len(self.inputs) > 1 else 0

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return _present(self.bias, self.scales)

    def describe(self) -> tuple[str, str]:
        bias = " + bias" if self.bias else ""
        share = f", {self.chosen} of {self.weight.shape[0]}" if self.chosen else ""
        return "linear", f"{self.weight.name} {self.weight.type.name}{bias}{share}"


@node
class Shortlist(Linear):
    """A product with only some of the weight's rows, which a reply chooses as it goes."""


@node
class Norm(Value):
    """In each run of `size` columns: x / sqrt(mean(x * x) + eps) * weight + bias.

    With `centre`, the run's mean is first taken from x. `weight` and `bias` are `size` long,
    or have values for every run.
    """

    weight: Tensor | None
    eps: float
    size: int
    bias: Tensor | None
    centre: bool

    @property
    def separate(self) -> bool:
        """Whether each run has weights of its own."""
        return any(tensor.shape[0] > self.size for tensor in self.vectors)

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return _present(self.weight, self.bias)

    def describe(self) -> tuple[str, str]:
        weight = self.weight.name if self.weight else f"in runs of {self.size}"
        details = f"{weight}{' + bias' if self.bias else ''}, eps {self.eps:g}"
        return "layer_norm" if self.centre else "rms_norm", details


@node
class Rotate(Value):
    rope: Rope
    head_size: int
    shift: int | None = None  # added to each position

    def describe(self) -> tuple[str, str]:
        rope = self.rope
        long = f", long factors after {rope.long_after}" if rope.long_frequencies else ""
        turned = f"{rope.width} of {self.head_size} rotated"
        return "rope", f"{rope.pairing}, {turned}, magnitude {rope.magnitude:g}{long}"


@node
class ChooseBlocks(Value):
    """The numbers of the `width` best blocks that end at the token or before, in rising order.

    A block is `block` tokens, and its key is the second input's row at its last. Its score is the
    sum over the first input's heads of max(q @ key, 0). Ties go to the earlier block, NaN ranks as
    minus infinity, and -1 fills the places that no block takes.
    """

    block: int
    mixes_tokens: ClassVar[bool] = True

    @property
    def head_size(self) -> int:
        return self.inputs[1].width

    @property
    def remembered(self) -> tuple[Value, ...]:
        return self.inputs[1:]

    def describe(self) -> tuple[str, str]:
        heads = self.inputs[0].width // self.head_size
        return "choose_blocks", f"{self.width} of {self.block} tokens, by {heads} heads"


@node
class Attend(Value):
    """Attention over the inputs q, k and v; or over q alone and the cache of `source`.

    A query at i sees the keys j with |i - j| < window (all, if that is 0), and if it is causal
    only those with j <= i. A head's sink is one more score in the softmax, neither scaled nor
    capped, that has no value. A node with a `source` has that node's settings, but for its sinks.

    Without v, the values are the start of each key. With a ChooseBlocks as the last input, a query
    sees only those blocks, and the tokens after the last whole block.
    """

    head_size: int
    scale: float
    window: int
    softcap: float
    causal: bool = True
    sinks: Tensor | None = None
    source: "Attend | None" = None
    both_ways: bool = field(default=False, repr=False)  # an image's tokens see its later ones too
    mixes_tokens: ClassVar[bool] = True

    @property
    def keys_and_values(self) -> tuple[Value, ...]:
        inputs = (self.source or self).inputs
        return inputs[1:-1] if self.blocks else inputs[1:]

    @property
    def blocks(self) -> ChooseBlocks | None:
        return last if isinstance(last := self.inputs[-1], ChooseBlocks) else None

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.head_size

    @property
    def value_size(self) -> int:
        return self.width // self.heads

    @property
    def viewed(self) -> bool:
        """Whether the values are the start of each key."""
        return len(self.keys_and_values) == 1

    @property
    def remembered(self) -> tuple[Value, ...]:
        return self.keys_and_values

    @property
    def kv_heads(self) -> int:
        return self.keys_and_values[0].width // self.head_size

    @property
    def needs(self) -> tuple[Value, ...]:
        return (self.source, *self.inputs) if self.source else self.inputs

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return _present(self.sinks)

    def describe(self) -> tuple[str, str]:
        parts = [f"{self.heads} heads, {self.kv_heads} KV heads"]
        if self.value_size != self.head_size:
            parts += [f"values of {self.value_size}" + " in the keys" * self.viewed]
        settings = {"scale": self.scale, "window": self.window, "softcap": self.softcap}
        parts += [f"{name} {number:g}" for name, number in settings.items() if number]
        parts += ["not causal"] * (not self.causal) + [sinks.name for sinks in self.vectors]
        return "reattend" if self.source else "attend", ", ".join(parts)


@node
class Store(Attend):
    """It only fills the cache, for another program to attend to."""


@node
class Conv(Value):
    """out[t, c] = bias[c] + the sum over j of weight[c, j] * x[t - (taps - 1 - j) * dilation, c].

    Before 0, x is zero. A weight that is an array has the same taps for every column.
    """

    weight: Tensor | Floats
    bias: Tensor | None = None
    dilation: int | None = None
    mixes_tokens: ClassVar[bool] = True

    @property
    def taps(self) -> int:
        return int(self.weight.shape[-1])

    @property
    def reach(self) -> int:
        """How many earlier tokens it keeps."""
        return (self.taps - 1) * (self.dilation or 1)

    @property
    def remembered(self) -> tuple[Value, ...]:
        return (self,)

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in (self.weight, self.bias) if isinstance(tensor, Tensor))

    def describe(self) -> tuple[str, str]:
        name = f"{self.weight.name}, " if isinstance(self.weight, Tensor) else ""
        apart = f", {self.dilation} apart" if self.dilation else ""
        return "conv", f"{name}{self.taps} taps{apart}{' + bias' if self.bias else ''}"


@node
class Scan(Value):
    """A recurrence over the inputs q, k, v, decay and, for the delta rule, beta.

    Each value head has a state S, (key_size, value_size), that starts at zero, and one decay and
    beta. Value head h uses the queries and keys of head h % key_heads; or, if they are
    `grouped`, those of head h // (value_heads / key_heads). For each token:

        S = S * exp(decay)
        v = beta * (v - k @ S)    # the delta rule only
        S = S + outer(k, v)
        out = scale * (q @ S)
    """

    key_size: int
    value_size: int
    scale: float
    grouped: Literal[True] | None = None
    mixes_tokens: ClassVar[bool] = True

    @property
    def remembered(self) -> tuple[Value, ...]:
        return (self,)

    @property
    def key_heads(self) -> int:
        return self.inputs[1].width // self.key_size

    @property
    def value_heads(self) -> int:
        return self.width // self.value_size

    @property
    def delta(self) -> bool:
        return len(self.inputs) == 5

    def describe(self) -> tuple[str, str]:
        heads = f"{self.value_heads} states of {self.key_size} by {self.value_size}"
        rule = ", delta rule" * self.delta + ", grouped" * bool(self.grouped)
        return "scan", f"{heads}, {self.key_heads} key heads, scale {self.scale:g}{rule}"


@node
class Slice(Value):
    """Columns start to start + size of each run of `period` columns."""

    start: int
    size: int
    period: int

    def describe(self) -> tuple[str, str]:
        return "split", f"columns {self.start} to {self.start + self.size} of each {self.period}"


@node
class Concat(Value):
    """Two inputs, each cut into `heads` runs: a run of the first, one of the second, and so on."""

    heads: int

    def describe(self) -> tuple[str, str]:
        return "concat", f"{self.heads} heads" if self.heads > 1 else ""


@node
class Repeat(Value):
    """The input, over and over."""


@node
class Activate(Value):
    function: str

    def describe(self) -> tuple[str, str]:
        return "activate", self.function


@node
class Pairwise(Value):
    """The second input may be narrower: each of its n values then serves width / n columns."""


@node
class Add(Pairwise):
    pass


@node
class Mul(Pairwise):
    pass


@node
class Divide(Pairwise):
    pass


@node
class Greater(Pairwise):
    """1 or 0. NaN is neither greater nor less than anything."""


@node
class Scale(Value):
    factor: float

    def describe(self) -> tuple[str, str]:
        return "scale", f"{self.factor:g}"


@node
class Clamp(Value):
    """Either limit may be infinite. NaN stays NaN."""

    low: float
    high: float

    def describe(self) -> tuple[str, str]:
        return "clamp", f"{self.low:g} to {self.high:g}"


@node
class Softmax(Value):
    """Over the whole row."""


@node
class Sum(Value):
    """The sum of each of `width` equal runs of the row."""

    def describe(self) -> tuple[str, str]:
        return "total", ""


@node
class TopK(Value):
    """The columns of the `width` largest scores, as floats: best first, ties to the lower one.

    NaN ranks as minus infinity, so the indices are always distinct and within the row. With
    `groups`, the row is that many equal runs, and each in turn gives an equal share of the indices.
    """

    groups: int | None = None

    def describe(self) -> tuple[str, str]:
        groups = f", in {self.groups} groups" if self.groups else ""
        return "top_k", f"{self.width} of {self.inputs[0].width}{groups}"


@node
class Mask(Value):
    """1 in the columns that the input, a TopK over as many, names; 0 in the others."""


@node
class Take(Value):
    """The columns of the first input that the second, a TopK over as many, names."""


@node
class WeightedSum(Value):
    """The first input is k blocks of `width`, and the second their k weights."""

    def describe(self) -> tuple[str, str]:
        return "weighted_sum", ""


@node
class Custom(Value):
    function: Callable[..., Any]
    constants: tuple[Floats, ...]
    address: int
    native: object  # what `address` came from, kept so that its library stays loaded
    origin: str  # the plugin and hook, for messages

    def describe(self) -> tuple[str, str]:
        return "custom", f"{'C' if self.address else 'numpy'}, from {self.origin}"


def ordered(outputs: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """Every value that the outputs need and that is not known, each after those that it needs."""
    order: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, ready = stack.pop()
        if ready:
            order[value] = None
        elif value not in order and value not in known:
            stack.append((value, True))
            stack.extend((source, False) for source in reversed(value.needs))
    return list(order)
