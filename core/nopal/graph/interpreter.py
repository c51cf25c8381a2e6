"""Run a graph in numpy: slow, plain, and the reference for the C executor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nopal.errors import PluginError
from nopal.graph import values
from nopal.graph.values import Floats, Value


def _sigmoid(x: Floats) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
}


def interpret(outputs: Sequence[Value], ids: Sequence[int]) -> list[Floats]:
    """Evaluate the outputs for a whole sequence, in float32 and with no cache."""
    order = values.ordered(outputs)
    last_use = {source: value for value in order for source in value.inputs}
    results: dict[Value, Floats] = {}
    for value in order:
        result = _evaluate(value, [results[source] for source in value.inputs], ids)
        results[value] = np.asarray(result, np.float32)
        for source in set(value.inputs).difference(outputs):
            if last_use[source] is value:
                del results[source]
    return [results[value] for value in outputs]


def call_custom(op: values.Custom, inputs: Sequence[Floats]) -> Floats:
    """Run a custom op's numpy function. It may keep or change the inputs."""
    name = f"{op.origin}: the custom op {getattr(op.function, '__name__', '')}"
    try:
        result = np.asarray(op.function(*inputs, *op.constants), np.float32)
    except Exception as error:
        raise PluginError(f"{name} raised {error!r}") from error
    if result.shape != (len(inputs[0]), op.width):
        raise PluginError(
            f"{name} returned shape {result.shape}; expected {(len(inputs[0]), op.width)}"
        )
    return result


def _evaluate(value: Value, inputs: list[Floats], ids: Sequence[int]) -> Any:
    match value:
        case values.Embed(weight=weight):
            return np.concatenate([weight.rows(i, i + 1).array() for i in ids])
        case values.Linear(weight=weight, bias=bias):
            return inputs[0] @ weight.array().T + (0 if bias is None else bias.array())
        case values.RmsNorm(weight=weight, eps=eps):
            x = inputs[0].reshape(len(ids), -1, weight.shape[0])
            x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight.array()
            return x.reshape(len(ids), -1)
        case values.Rotate():
            return _rotate(value, inputs[0])
        case values.Attend():
            return _attend(value, *inputs)
        case values.Activate(function=function):
            return ACTIVATIONS[function](inputs[0])
        case values.Add():
            return inputs[0] + inputs[1]
        case values.Mul():
            return inputs[0] * inputs[1]
        case values.Scale(factor=factor):
            return inputs[0] * factor
        case values.Custom():
            return call_custom(value, [x.copy() for x in inputs])
    raise PluginError(f"{value!r} was not made by an op")


def _rotate(op: values.Rotate, x: Floats) -> Floats:
    rope, tokens = op.rope, len(x)
    long = rope.long_frequencies and tokens > rope.long_after
    frequencies = np.array(rope.long_frequencies if long else rope.frequencies, np.float32)
    angles = np.arange(tokens, dtype=np.float32)[:, None, None] * frequencies
    cos, sin = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
    if rope.pairing == "adjacent":
        first, second = slice(0, rope.width, 2), slice(1, rope.width, 2)
    else:
        first, second = slice(0, rope.width // 2), slice(rope.width // 2, rope.width)
    heads = x.reshape(tokens, -1, op.head_size)
    out = heads.copy()
    out[..., first] = heads[..., first] * cos - heads[..., second] * sin
    out[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return out.reshape(tokens, -1)


def _attend(op: values.Attend, q: Floats, k: Floats, v: Floats) -> Floats:
    tokens = len(q)
    q, k, v = (x.reshape(tokens, -1, op.head_size) for x in (q, k, v))
    age = np.arange(tokens)[:, None] - np.arange(tokens)
    hidden = (age < 0) | (age >= (op.window or tokens))
    out = np.empty_like(q)
    for head in range(q.shape[1]):
        shared = head * op.kv_heads // q.shape[1]
        scores = q[:, head] @ k[:, shared].T * op.scale
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        scores[hidden] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[:, head] = weights / weights.sum(axis=-1, keepdims=True) @ v[:, shared]
    return out.reshape(tokens, -1)
