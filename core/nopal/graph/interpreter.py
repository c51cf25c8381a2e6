"""Run a graph in numpy: slow, plain, and the reference for the C executor."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
FUNCTIONS: dict[str, Callable[[Floats], Any]] = {
    **ACTIVATIONS,
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "log": np.log,
    "floor": np.floor,
    "abs": np.abs,
    "sign": np.sign,
    "sqrt": np.sqrt,
}
_PAIRWISE: dict[type, np.ufunc] = {
    values.Add: np.add,
    values.Mul: np.multiply,
    values.Divide: np.divide,
    values.Greater: np.greater,
}


class Extra(NamedTuple):
    """What a token of an image has besides its id, as np_token in api.h describes it."""

    row: Floats | None
    axes: Sequence[int]
    last: int


def interpret(
    outputs: Sequence[Value], ids: Sequence[int], extras: Sequence[Extra] = ()
) -> list[Floats]:
    """Evaluate the outputs for a whole sequence, in float32 and with no cache."""
    order = values.ordered(outputs)
    last_use = {source: value for value in order for source in _operands(value)}
    results: dict[Value, Floats] = {}
    for value in order:
        result = evaluate(value, [results[source] for source in _operands(value)], ids, extras)
        results[value] = np.asarray(result, np.float32)
        for source in set(_operands(value)).difference(outputs):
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


def _operands(value: Value) -> tuple[Value, ...]:
    if isinstance(value, values.Attend):
        return (value.inputs[0], *value.keys_and_values, *filter(None, [value.blocks]))
    return value.inputs


def evaluate(
    value: Value, inputs: list[Floats], ids: Sequence[int], extras: Sequence[Extra] = ()
) -> Any:
    """One op, on the rows of its operands."""
    tokens = min(map(len, inputs), default=len(ids))  # after a merge, constants have rows to spare
    inputs = [x[:tokens] for x in inputs]
    match value:
        case values.Given(start=start, width=width):
            out = inputs[0].copy()
            for token, (row, _, _) in enumerate(extras):
                out[token] = out[token] if row is None else row[start : start + width]
            return out
        case values.Merge():
            return inputs[0].reshape(-1, value.width)
        case values.Constant(row=row):
            return np.tile(row, (tokens, 1))
        case values.Position():
            return np.arange(tokens)[:, None]
        case values.After(token=token):
            return np.cumsum([False, *np.equal(ids, token)[:-1]])[:, None] > 0
        case values.Embed(weight=weight):
            rows = np.nan_to_num(inputs[0][:, 0]).clip(0, weight.shape[0] - 1) if inputs else ids
            return _rows(value, rows)
        case values.EmbedNgrams():
            return _rows(value, _hashed(value, ids)).reshape(tokens, -1)
        case values.Linear() if value.chosen:
            return _experts(value, *inputs)
        case values.Linear(weight=weight, bias=bias):
            return inputs[0] @ weight.array().T * _scales(value) + (
                0 if bias is None else bias.array()
            )
        case values.Norm():
            return _norm(value, inputs[0])
        case values.Rotate():
            return _rotate(value, inputs[0], extras)
        case values.Attend():
            return _attend(value, inputs, extras)
        case values.ChooseBlocks():
            return _choose_blocks(value, *inputs)
        case values.Conv():
            return _conv(value, inputs[0])
        case values.Repeat():
            return np.tile(inputs[0], value.width // inputs[0].shape[1])
        case values.Scan():
            return _scan(value, *inputs)
        case values.Slice(start=start, size=size, period=period):
            runs = inputs[0].reshape(tokens, -1, period)
            return runs[..., start : start + size].reshape(tokens, -1)
        case values.Concat(heads=heads):
            return np.dstack([x.reshape(tokens, heads, -1) for x in inputs]).reshape(tokens, -1)
        case values.Activate(function=function):
            with np.errstate(divide="ignore"):  # log(0) is how a mask becomes minus infinity
                return FUNCTIONS[function](inputs[0])
        case values.Pairwise():
            a, b = inputs
            return _PAIRWISE[type(value)](a, b.repeat(value.width // b.shape[1], axis=1))
        case values.Scale(factor=factor):
            return inputs[0] * factor
        case values.Clamp(low=low, high=high):
            return inputs[0].clip(low, high)
        case values.Softmax():
            return _softmax(inputs[0])
        case values.Sum():
            return inputs[0].reshape(tokens, value.width, -1).sum(axis=2)
        case values.TopK():
            runs = inputs[0].reshape(tokens, value.groups or 1, -1)
            starts = np.arange(0, inputs[0].shape[1], runs.shape[2])[:, None]
            return (_ranked(runs)[..., : value.width // len(starts)] + starts).reshape(tokens, -1)
        case values.Mask():
            return (inputs[0][..., None] == np.arange(value.width)).any(axis=1)
        case values.Take():
            return np.take_along_axis(inputs[0], inputs[1].astype(int), axis=1)
        case values.WeightedSum():
            return (inputs[0].reshape(tokens, -1, value.width) * inputs[1][..., None]).sum(axis=1)
        case values.Custom():
            return call_custom(value, [x.copy() for x in inputs])
    raise PluginError(f"{value!r} was not made by an op")


def _softmax(scores: Floats) -> Any:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _ranked(scores: Floats) -> Any:
    return np.argsort(-np.fmax(scores, -np.inf), kind="stable")


def _scales(op: values.Weighted) -> Any:
    return (
        np.ones(op.weight.shape[:-2] or 1, np.float32) if op.scales is None else op.scales.array()
    )


def _rows(op: values.Weighted, rows: Any) -> Any:
    return np.concatenate([op.weight.rows(i, i + 1).array() for i in map(int, rows)]) * _scales(op)


def _hashed(op: values.EmbedNgrams, ids: Sequence[int]) -> Iterator[int]:
    for end in range(len(ids)):
        recent = [ids[end]]
        for back in range(1, len(op.multipliers)):
            ended = back > end or op.boundary in recent[1:]
            recent.append(op.boundary if ended else ids[end - back])
        terms = np.array(recent, np.uint64) * op.multipliers.view(np.uint64)
        hashes = np.bitwise_xor.accumulate(terms)[op.orders - 1]
        yield from (hashes % op.sizes.view(np.uint64)).view(np.int64) + op.offsets


def _conv(op: values.Conv, x: Floats) -> Any:
    padded = np.pad(x, ((op.reach, 0), (0, 0)))
    taps = op.weight if isinstance(op.weight, np.ndarray) else op.weight.array().T
    terms = (padded[j * (op.dilation or 1) :][: len(x)] * tap for j, tap in enumerate(taps))
    return sum(terms, 0 if op.bias is None else op.bias.array())


def _experts(op: values.Linear, x: Floats, indices: Floats) -> Floats:
    _, rows, columns = op.weight.shape
    blocks = np.broadcast_to(x.reshape(len(x), -1, columns), (*indices.shape, columns))
    out = np.empty((*indices.shape, rows), np.float32)
    for expert in map(int, np.unique(indices)):
        matrix = op.weight.rows(expert, expert + 1).array()[0]
        bias = 0 if op.bias is None else op.bias.array()[expert]
        out[indices == expert] = blocks[indices == expert] @ matrix.T * _scales(op)[expert] + bias
    return out.reshape(len(x), -1)


def _norm(op: values.Norm, x: Floats) -> Any:
    runs = x.reshape(len(x), -1, op.size)
    if op.centre:
        runs = runs - runs.mean(axis=-1, keepdims=True)
    runs = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + op.eps)
    if op.weight is not None:
        runs = runs * op.weight.array().reshape(-1, op.size)
    if op.bias is not None:
        runs = runs + op.bias.array().reshape(-1, op.size)
    return runs.reshape(x.shape)


def _rotate(op: values.Rotate, x: Floats, extras: Sequence[Extra]) -> Floats:
    rope, tokens = op.rope, len(x)
    long = rope.long_frequencies and tokens > rope.long_after
    frequencies = np.array(rope.long_frequencies if long else rope.frequencies, np.float32)
    places = np.arange(tokens, dtype=np.float32)[:, None]
    if rope.axes and extras:
        places = np.array([extra.axes for extra in extras], np.float32)[:, rope.axes]
    angles = (places[:, None] + (op.shift or 0)) * frequencies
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


def _choose_blocks(op: values.ChooseBlocks, q: Floats, k: Floats) -> Floats:
    out = np.full((len(q), op.width), -1, np.float32)
    for token, heads in enumerate(q.reshape(len(q), -1, op.head_size)):
        scores = np.maximum(heads @ k[op.block - 1 : token + 1 : op.block].T, 0).sum(axis=0)
        best = np.sort(_ranked(scores)[: op.width])
        out[token, : len(best)] = best
    return out


def _attend(op: values.Attend, inputs: list[Floats], extras: Sequence[Extra]) -> Floats:
    tokens = len(inputs[0])
    q, k = (x.reshape(tokens, -1, op.head_size) for x in inputs[:2])
    v = k[..., : op.value_size] if op.viewed else inputs[2].reshape(tokens, -1, op.value_size)
    age = np.arange(tokens)[:, None] - np.arange(tokens)
    hidden = ((age < 0) & op.causal) | (abs(age) >= (op.window or tokens))
    if op.both_ways and extras:
        hidden &= (age >= 0) | (np.arange(tokens) > np.array([[extra.last] for extra in extras]))
    if op.blocks:
        numbers = np.arange(tokens) // op.blocks.block
        for token, chosen in enumerate(inputs[-1]):
            hidden[token] |= ~np.isin(numbers, [*chosen, (token + 1) // op.blocks.block])
    sinks = np.full(q.shape[1], -np.inf, np.float32) if op.sinks is None else op.sinks.array()
    out = np.empty((tokens, op.heads, op.value_size), np.float32)
    for head, sink in enumerate(sinks):
        shared = head * op.kv_heads // q.shape[1]
        scores = q[:, head] @ k[:, shared].T * op.scale
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        scores[hidden] = -np.inf
        weights = _softmax(np.column_stack([scores, np.full(tokens, sink)]))
        out[:, head] = weights[:, :tokens] @ v[:, shared]
    return out.reshape(tokens, -1)


def _scan(
    op: values.Scan, q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats | None = None
) -> Floats:
    tokens, heads = len(q), np.arange(op.value_heads) % op.key_heads
    heads = np.sort(heads) if op.grouped else heads
    q, k = (x.reshape(tokens, -1, 1, op.key_size)[:, heads] for x in (q, k))
    v = v.reshape(tokens, -1, 1, op.value_size)
    state = np.zeros((op.value_heads, op.key_size, op.value_size), np.float32)
    out = np.empty_like(v)
    for t in range(tokens):
        state *= np.exp(decay[t])[:, None, None]
        written = v[t] if beta is None else beta[t][:, None, None] * (v[t] - k[t] @ state)
        state += k[t].mT * written
        out[t] = op.scale * (q[t] @ state)
    return out.reshape(tokens, -1)
