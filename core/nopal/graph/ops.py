"""The operations that a graph is made of. Each checks its shapes, so that C need not."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, get_args

import numpy as np

from nopal.checks import real, whole
from nopal.errors import InputError, ModelError
from nopal.files import Tensor
from nopal.graph import values
from nopal.graph.config import MAX_CONTEXT, MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH
from nopal.graph.rope import Rope
from nopal.graph.values import Value

__all__ = [
    "activate",
    "add",
    "attend",
    "custom",
    "embed",
    "linear",
    "mul",
    "rms_norm",
    "rope",
    "scale",
]

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"]
MAX_CUSTOM_INPUTS = 3
building: ContextVar[str] = ContextVar("building", default="")  # the plugin and hook at work


def embed(weight: Tensor) -> Value:
    """Each token's row of `weight`."""
    return values.Embed((), _matrix(weight)[1], weight)


def linear(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    """x @ weight.T + bias."""
    rows, _ = _matrix(weight)
    _expect(weight, (rows, _value(x).width))
    if bias is not None:
        _expect(bias, (rows,))
    return values.Linear((x,), rows, weight, bias)


def rms_norm(x: Value, weight: Tensor, eps: float) -> Value:
    """x / rms(x) * weight. A weight narrower than x normalizes each head by itself."""
    if len(_tensor(weight).shape) != 1 or _value(x).width % weight.shape[0]:
        _expect(weight, (_value(x).width,))
    return values.RmsNorm((x,), x.width, weight, real("eps", eps, 0))


def rope(x: Value, rope: Rope, head_size: int) -> Value:
    """Rotate each head of x by its token's position."""
    if not isinstance(rope, Rope):
        raise InputError(f"expected a Rope, not {type(rope).__name__}")
    _heads(x, head_size)
    if rope.width > head_size:
        raise ModelError(f"RoPE rotates {rope.width} values, but a head has only {head_size}")
    return values.Rotate((x,), x.width, rope, int(head_size))


def attend(
    q: Value,
    k: Value,
    v: Value,
    head_size: int,
    *,
    scale: float | None = None,
    window: int = 0,
    softcap: float = 0.0,
) -> Value:
    """Causal attention over the cached keys and values. Query heads share KV heads in order.

    `scale` defaults to head_size ** -0.5. A query sees the last `window` keys, its own included,
    or all of them when that is 0. `softcap` squeezes scores to softcap * tanh(score / softcap).
    """
    heads, kv_heads = _heads(q, head_size), _heads(k, head_size)
    _same_width("attend's keys and values", k, v)
    if heads % kv_heads:
        raise ModelError(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    return values.Attend(
        (q, k, v),
        q.width,
        int(head_size),
        head_size**-0.5 if scale is None else real("scale", scale),
        min(whole("window", window, 0, 1 << 64), MAX_CONTEXT),
        real("softcap", softcap, 0),
    )


def activate(x: Value, function: Activation) -> Value:
    """Apply silu, gelu, gelu_tanh, relu, tanh or sigmoid to each element."""
    if function not in get_args(Activation):
        known = ", ".join(get_args(Activation))
        raise InputError(f"the activation must be one of {known}, not {function!r}")
    return values.Activate((x,), _value(x).width, function)


def add(a: Value, b: Value) -> Value:
    return values.Add((a, b), _same_width("add's inputs", a, b))


def mul(a: Value, b: Value) -> Value:
    return values.Mul((a, b), _same_width("mul's inputs", a, b))


def scale(x: Value, factor: float) -> Value:
    return values.Scale((x,), _value(x).width, real("factor", factor))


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
    widths = [_value(x).width for x in inputs]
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


def _value(x: Value) -> Value:
    if not isinstance(x, Value):
        raise InputError(f"expected a graph value, not {type(x).__name__}")
    return x


def _tensor(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(f"expected a Tensor from layer.tensor(), not {type(tensor).__name__}")
    return tensor


def _matrix(weight: Tensor) -> tuple[int, ...]:
    if len(_tensor(weight).shape) != 2 or max(weight.shape) > MAX_WIDTH:
        raise ModelError(
            f"the tensor {weight.name} has shape {weight.shape}; expected a matrix of at most "
            f"{MAX_WIDTH} rows and columns"
        )
    return weight.shape


def _expect(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if _tensor(tensor).shape != shape:
        raise ModelError(f"the tensor {tensor.name} has shape {tensor.shape}; expected {shape}")


def _describe(x: Value) -> str:
    source = x
    while not isinstance(source, values.Linear | values.Embed):
        source = source.inputs[0]
    return f"{x.width} (from {source.weight.name})"


def _same_width(what: str, a: Value, b: Value) -> int:
    if _value(a).width != _value(b).width:
        raise ModelError(f"{what} differ in width: {_describe(a)} and {_describe(b)}")
    return a.width


def _heads(x: Value, head_size: int) -> int:
    heads, rest = divmod(_value(x).width, whole("head_size", head_size, 1, MAX_HEAD_SIZE))
    if rest or heads > MAX_HEADS:
        raise ModelError(f"a width of {_describe(x)} is not 1 to {MAX_HEADS} heads of {head_size}")
    return heads
