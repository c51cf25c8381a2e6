"""The operations that a graph is made of. Each checks its shapes, so that C need not."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, get_args

import numpy as np

from nopal.checks import real, whole
from nopal.errors import InputError, ModelError
from nopal.files import Tensor
from nopal.graph import shapes, values
from nopal.graph.config import MAX_CONTEXT, MAX_EXPERTS, MAX_HEADS, MAX_WIDTH, Activation
from nopal.graph.mixing import attend, choose_blocks, conv, embed_ngrams, reattend, scan
from nopal.graph.rope import Rope
from nopal.graph.values import Value
from nopal.graph.views import view

__all__ = [
    "activate",
    "add",
    "after",
    "attend",
    "choose_blocks",
    "clamp",
    "concat",
    "constant",
    "conv",
    "custom",
    "divide",
    "embed",
    "embed_ngrams",
    "exp",
    "greater",
    "layer_norm",
    "linear",
    "linear_heads",
    "mask",
    "merge",
    "mul",
    "position",
    "reattend",
    "repeat",
    "rms_norm",
    "rope",
    "scale",
    "scan",
    "softmax",
    "softplus",
    "split",
    "take",
    "top_k",
    "total",
    "view",
    "weighted_sum",
    "with_images",
]

for _op in (attend, choose_blocks, conv, embed_ngrams, reattend, scan, view):
    _op.__module__ = __name__  # where users find them, for help() and the list of public names

MAX_CUSTOM_INPUTS = 3
building: ContextVar[str] = ContextVar("building", default="")  # the plugin and hook at work


def constant(row: Tensor | Sequence[float] | float) -> Value:
    """The same row for every token: a vector, one row of a matrix, or a number."""
    name = row.name if isinstance(row, Tensor) else ""
    shape = row.shape if isinstance(row, Tensor) else np.shape(row)
    if math.prod(shape[:-1]) != 1 or not 1 <= math.prod(shape) <= MAX_WIDTH:
        what = f"the tensor {name}" if name else "a constant"
        raise ModelError(f"{what} has shape {shape}; expected one row of 1 to {MAX_WIDTH} values")
    floats = (row.array() if isinstance(row, Tensor) else np.array(row, np.float32)).reshape(-1)
    floats.flags.writeable = False
    return values.Constant((), floats.size, floats, name)


def position() -> Value:
    """One wide: each token's place in its sequence, from 0."""
    return values.Position((), 1)


def after(token: int) -> Value:
    """One wide: 1 if this id comes earlier in the text, else 0. Only an encoder may use it."""
    return values.After((), 1, whole("token", token, 0, MAX_WIDTH))


def with_images(x: Value, part: int = 0) -> Value:
    """x, but an image's tokens take the tower's rows. Those may be several parts as wide as x."""
    return values.Given((x,), shapes.value(x).width, x.width * whole("part", part, 0, MAX_HEADS))


def merge(x: Value, count: int) -> Value:
    """In a tower: one row for each block of `count` patches, with their rows side by side."""
    return values.Merge(
        (x,), x.width * whole("count", count, 1, MAX_WIDTH // shapes.value(x).width)
    )


def embed(weight: Tensor, index: Value | None = None) -> Value:
    """Each token's row of `weight`, or the row that a one-wide `index` names."""
    if index is not None and shapes.value(index).width != 1:
        raise ModelError(f"embed's index must be one wide, not {shapes.width_of(index)}")
    return values.Embed(() if index is None else (index,), shapes.matrix(weight)[1], weight)


def linear(
    x: Value, weight: Tensor, bias: Tensor | None = None, *, indices: Value | None = None
) -> Value:
    """x @ weight.T + bias.

    With `indices` from `top_k`, the weight and bias are stacks, and the result has a block for
    each index. x is then one block that they all share, or a block for each.
    """
    *stack, rows, columns = shapes.matrix(weight, stacked=indices is not None)
    chosen = 1
    if indices is not None:
        chosen = shapes.choice(indices, stack[0], f"the tensor {weight.name} stacks")
    if shapes.value(x).width != chosen * columns:
        shapes.expect(weight, (*stack, rows, x.width))
    shapes.expect(bias, (*stack, rows))
    width = whole("the width of the chosen blocks", chosen * rows, 1, MAX_WIDTH)
    return values.Linear((x,) if indices is None else (x, indices), width, weight, bias)


def linear_heads(x: Value, weight: Tensor) -> Value:
    """Each head of x, times its own matrix of a stack (heads, rows, columns)."""
    heads, rows, columns = shapes.matrix(weight, stacked=True)
    if shapes.value(x).width != whole("the number of heads", heads, 1, MAX_HEADS) * columns:
        raise ModelError(
            f"the tensor {weight.name} has shape {weight.shape}, for {heads} heads of {columns}; "
            f"it was given a width of {shapes.width_of(x)}"
        )
    width = whole("the width of the heads' products", heads * rows, 1, MAX_WIDTH)
    return values.Linear((x, constant(range(heads))), width, weight, None)


def rms_norm(x: Value, weight: Tensor | None, eps: float, *, size: int | None = None) -> Value:
    """x / rms(x) * weight. A weight narrower than x, or a `size`, normalizes each head alone.

    With a `size`, the weight may be as wide as x, and then each head has its own part.
    """
    return _norm(x, weight, None, eps, size, centre=False)


def layer_norm(
    x: Value, weight: Tensor | None, bias: Tensor | None, eps: float, *, size: int | None = None
) -> Value:
    """(x - mean(x)) / std(x) * weight + bias, as a whole or by heads like `rms_norm`."""
    return _norm(x, weight, bias, eps, size, centre=True)


def rope(x: Value, rope: Rope, head_size: int, *, shift: int = 0) -> Value:
    """Rotate each head of x by its token's position, plus `shift`."""
    if not isinstance(rope, Rope):
        raise InputError(f"expected a Rope, not {type(rope).__name__}")
    shapes.heads(x, head_size)
    if rope.width > head_size:
        raise ModelError(f"RoPE rotates {rope.width} values, but a head has only {head_size}")
    shift = whole("shift", shift, -MAX_CONTEXT, MAX_CONTEXT)
    return values.Rotate((x,), x.width, rope, int(head_size), shift or None)


def split(x: Value, sizes: Sequence[int], *, heads: int = 1) -> tuple[Value, ...]:
    """Cut x into parts of these widths. With `heads`, cut each head so, and join like parts."""
    sizes = [whole("the size of a part", size, 1, MAX_WIDTH) for size in sizes]
    period = sum(sizes)
    if period * whole("heads", heads, 1, MAX_WIDTH) != shapes.value(x).width:
        each = f"{heads} heads with " if heads > 1 else ""
        raise ModelError(f"a width of {shapes.width_of(x)} is not {each}parts of {sizes}")
    return tuple(
        values.Slice((x,), size * int(heads), stop - size, size, period)
        for size, stop in zip(sizes, accumulate(sizes), strict=True)
    )


def concat(parts: Sequence[Value], *, heads: int = 1) -> Value:
    """Join the parts side by side, or with `heads`, head by head. It undoes `split`."""
    if not isinstance(parts, Sequence) or not parts:
        raise InputError(f"concat needs a list of values, not {parts!r}")
    heads = whole("heads", heads, 1, MAX_WIDTH)
    for part in parts:
        shapes.parts(part, heads, "heads")
    whole("the joined width", sum(part.width for part in parts), 1, MAX_WIDTH)
    joined = parts[0]
    for part in parts[1:]:
        joined = values.Concat((joined, part), joined.width + part.width, heads)
    return joined


def repeat(x: Value, times: int) -> Value:
    """x, this many times side by side."""
    return values.Repeat(
        (x,), x.width * whole("times", times, 1, MAX_WIDTH // shapes.value(x).width)
    )


def activate(x: Value, function: Activation) -> Value:
    """Apply a function, such as silu, gelu or log, to each element."""
    if function not in get_args(Activation):
        known = ", ".join(get_args(Activation))
        raise InputError(f"the activation must be one of {known}, not {function!r}")
    return values.Activate((x,), shapes.value(x).width, function)


def softplus(x: Value) -> Value:
    return activate(x, "softplus")


def exp(x: Value) -> Value:
    return activate(x, "exp")


def add(a: Value, b: Value | Tensor | float, *, head_size: int | None = None) -> Value:
    """a + b. b may be a constant, or one wide, or with `head_size` have a value for each head."""
    return _pairwise(values.Add, a, b, head_size)


def mul(a: Value, b: Value | Tensor | float, *, head_size: int | None = None) -> Value:
    """a * b, with b as in `add`."""
    return _pairwise(values.Mul, a, b, head_size)


def divide(a: Value, b: Value | Tensor | float, *, head_size: int | None = None) -> Value:
    """a / b, with b as in `add`."""
    return _pairwise(values.Divide, a, b, head_size)


def greater(a: Value, b: Value | Tensor | float, *, head_size: int | None = None) -> Value:
    """1 where a > b, and 0 elsewhere, with b as in `add`."""
    return _pairwise(values.Greater, a, b, head_size)


def scale(x: Value, factor: float) -> Value:
    return values.Scale((x,), shapes.value(x).width, real("factor", factor))


def clamp(x: Value, low: float | None = None, high: float | None = None) -> Value:
    least = -math.inf if low is None else real("low", low)
    most = math.inf if high is None else real("high", high, least)
    return values.Clamp((x,), shapes.value(x).width, least, most)


def softmax(x: Value) -> Value:
    return values.Softmax((x,), shapes.value(x).width)


def total(x: Value, *, heads: int = 1) -> Value:
    """One wide: the sum of each token's row. With `heads`, the sum of each head."""
    shapes.parts(x, heads, "heads")
    return values.Sum((x,), int(heads))


def top_k(scores: Value, k: int, *, groups: int = 1) -> Value:
    """The indices of the k largest scores, best first. A tie goes to the lower index.

    With `groups`, the scores are that many equal runs, and each in turn gives its k.
    """
    whole("the number of scores", shapes.value(scores).width, 1, MAX_EXPERTS)
    k = whole("the number of experts used", k, 1, shapes.parts(scores, groups, "groups"))
    return values.TopK((scores,), k * int(groups), int(groups) if groups > 1 else None)


def mask(indices: Value) -> Value:
    """As wide as the scores that `top_k` chose among: 1 where it chose, and 0 elsewhere."""
    return values.Mask((indices,), shapes.among(indices))


def take(x: Value, indices: Value) -> Value:
    """The columns of x that `top_k` chose."""
    chosen = shapes.choice(indices, shapes.value(x).width, "take was given a width of")
    return values.Take((x, indices), chosen)


def weighted_sum(blocks: Value, weights: Value) -> Value:
    """Add up the blocks, as `linear` makes them from a stack, each times its weight."""
    width, rest = divmod(shapes.value(blocks).width, shapes.value(weights).width)
    if rest:
        raise ModelError(f"a width of {shapes.width_of(blocks)} is not {weights.width} blocks")
    return values.WeightedSum((blocks, weights), width)


def custom(
    function: Callable[..., Any],
    *inputs: Value,
    constants: Sequence[Any] = (),
    width: int | None = None,
    native: Any = None,
) -> Value:
    """An op of your own, which treats each token's row by itself.

    `function(*inputs, *constants)` takes float32 arrays, the inputs shaped (tokens, width), and
    returns (tokens, `width`); `width` defaults to the first input's. A constant is a Tensor, an
    array or a number. `native`, a ctypes or cffi function that fits `nopal_op` in nopal_op.h,
    does the same work inside the C executor.
    """
    if not callable(function):
        raise InputError(f"a custom op needs a function first, not {type(function).__name__}")
    whole("the number of a custom op's inputs", len(inputs), 1, MAX_CUSTOM_INPUTS)
    widths = [shapes.value(x).width for x in inputs]
    width = whole("width", widths[0] if width is None else width, 1, MAX_WIDTH)
    arrays = [c.array() if isinstance(c, Tensor) else np.array(c, np.float32) for c in constants]
    for array in arrays:
        array.flags.writeable = False
    address = 0 if native is None else _address(native)
    return values.Custom(inputs, width, function, tuple(arrays), address, native, building.get())


def _address(function: Any) -> int:
    import ctypes

    import cffi

    ffi = cffi.FFI()
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    if isinstance(function, ffi.CData) and ffi.typeof(function).kind == "function":
        return int(ffi.cast("uintptr_t", function))
    raise InputError(f"native must be a ctypes or cffi function, not {type(function).__name__}")


def _norm(
    x: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    size: int | None,
    centre: bool,
) -> Value:
    width = shapes.value(x).width
    if size is None:
        by_heads = weight is not None and width % shapes.tensor(weight).shape[0] == 0
        size = weight.shape[0] if weight is not None and by_heads else width
    shapes.runs(x, size)
    first = weight or bias
    each = width if first is not None and shapes.tensor(first).shape == (width,) else size
    shapes.expect(weight, (each,))
    shapes.expect(bias, (each,))
    return values.Norm((x,), width, weight, real("eps", eps, 0), int(size), bias, centre)


def _pairwise(
    kind: type[values.Pairwise], a: Value, b: Value | Tensor | float, head_size: int | None
) -> Value:
    """Other widths than these are refused, since they are more often a mistake than meant."""
    name = kind.__name__.lower()
    b = constant(b) if isinstance(b, Tensor | int | float | np.number) else shapes.value(b)
    if head_size is not None:
        if shapes.runs(a, head_size) != b.width:
            raise ModelError(
                f"{name} needs a value for each head of {head_size} in {shapes.width_of(a)}, "
                f"not {shapes.width_of(b)}"
            )
    elif shapes.value(a).width == 1 < b.width and kind in (values.Add, values.Mul):
        a, b = b, a
    elif b.width > 1:
        shapes.same_width(f"{name}'s inputs", a, b)
    return kind((a, b), a.width)
