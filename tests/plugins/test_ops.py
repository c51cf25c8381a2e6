"""Each general op gives the values that its definition does, and refuses shapes that do not fit."""

import math

import numpy as np
import pytest

import graphs
from nopal.errors import InputError, ModelError
from nopal.graph import values
from nopal.graph.interpreter import interpret
from nopal.plugin import ops

TOKENS = 21


@pytest.fixture(params=["numpy", "native"])
def expect(request):
    def expect(value, wanted, tolerance=1e-5):
        count = len(wanted)
        if request.param == "numpy":
            found = interpret([value], range(count))[0]
        else:
            found = graphs.run(value, count)
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)

    return expect


@pytest.fixture
def tensor(tmp_path):
    return lambda array: graphs.tensors_of(tmp_path, w=array)["w"]


@pytest.fixture
def rows(tensor):
    """A value whose rows are these, for the ids 0, 1, 2 and so on."""
    return lambda array: ops.embed(tensor(array))


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(size=shape).astype(np.float32).astype(np.float64)


def test_constants_and_narrow_values_are_repeated(expect, rows, tensor):
    x = rows([[1, 2, 3, 4], [5, 6, 7, 8]])
    expect(ops.add(x, 0.5), [[1.5, 2.5, 3.5, 4.5], [5.5, 6.5, 7.5, 8.5]])
    expect(ops.mul(x, tensor([1, 0, -1, 2])), [[1, 0, -3, 8], [5, 0, -7, 16]])
    expect(ops.mul(ops.position(), x), [[0, 0, 0, 0], [5, 6, 7, 8]])
    expect(
        ops.add(x, rows([[10, 20], [30, 40]]), head_size=2), [[11, 12, 23, 24], [35, 36, 47, 48]]
    )
    expect(ops.divide(x, ops.total(x)), [[0.1, 0.2, 0.3, 0.4], [n / 26 for n in (5, 6, 7, 8)]])


def test_an_index_outside_the_table_takes_the_nearest_row(expect, rows, tensor):
    table = tensor([[0, 1], [2, 3], [4, 5]])
    expect(ops.embed(table, rows([[1.9], [-4], [7], [0]])), [[2, 3], [0, 1], [4, 5], [0, 1]])
    expect(ops.embed(table, ops.position()), [[0, 1], [2, 3], [4, 5]])


def test_split_and_concat(expect, rows):
    x = rows([range(12)])
    a, b, c = ops.split(x, [1, 3, 2], heads=2)
    expect(b, [[1, 2, 3, 7, 8, 9]])
    expect(ops.concat([c, a]), [[4, 5, 10, 11, 0, 6]])
    expect(ops.concat([a, b, c], heads=2), [range(12)])
    expect(ops.split(x, [9, 3])[1], [[9, 10, 11]])


def test_functions_of_one_element(expect, rows):
    numbers = [-80, -2.5, -1e-3, 0, 1, 2.5, 30, 80]
    x = rows([numbers])
    expect(ops.softplus(x), [[math.log1p(math.exp(n)) for n in numbers]])
    expect(ops.exp(x), [[math.exp(n) for n in numbers]])
    expect(ops.activate(x, "floor"), [[-80, -3, -1, 0, 1, 2, 30, 80]])
    expect(ops.activate(ops.exp(x), "log"), [numbers])
    expect(ops.softplus(ops.scale(x, 1e4)), [[0, 0, 4.54e-5, math.log(2), 1e4, 2.5e4, 3e5, 8e5]])
    expect(ops.clamp(x, -2, 2), [[-2, -2, -1e-3, 0, 1, 2, 2, 2]])
    expect(ops.clamp(x, high=0), [[-80, -2.5, -1e-3, 0, 0, 0, 0, 0]])


def test_norms(expect, rows, tensor, normal):
    x, weight, bias = normal(TOKENS, 3, 10) + 5, normal(10), normal(10)
    value = rows(x.reshape(TOKENS, -1))
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.1)
    wanted = (standard * weight + bias).reshape(TOKENS, -1)
    expect(ops.layer_norm(value, tensor(weight), tensor(bias), 0.1), wanted)
    expect(ops.layer_norm(value, None, None, 0.1, size=10), standard.reshape(TOKENS, -1))
    expect(ops.rms_norm(rows([[3, 4, 0, 0]]), None, 0), [[1.2, 1.6, 0, 0]])


def test_top_k_puts_the_best_first_and_breaks_ties_low(expect, rows):
    scores = rows([[1, 3, 2, 3], [0, 0, 0, 0], [np.nan, -5, np.nan, -7], [np.nan] * 4])
    chosen = ops.top_k(scores, 3)
    expect(chosen, [[1, 3, 2], [0, 1, 2], [1, 3, 0], [0, 1, 2]])
    expect(ops.take(ops.constant([10, 11, 12, 13]), chosen), [[11, 13, 12], [10, 11, 12]])


def test_softmax_takes_large_scores(expect, rows):
    expect(
        ops.softmax(rows([[1000, 1000, -1000], [0, math.log(3), 0]])),
        [[0.5, 0.5, 0], [0.2, 0.6, 0.2]],
    )


def test_each_token_uses_its_own_experts(expect, rows, tensor, normal):
    x, scores, weights = normal(TOKENS, 32), normal(TOKENS, 5), normal(TOKENS, 2)
    first, bias, second = normal(5, 40, 32), normal(5, 40), normal(5, 7, 40)
    chosen = ops.top_k(rows(scores), 2)
    inner = ops.linear(rows(x), tensor(first), tensor(bias), indices=chosen)
    out = ops.weighted_sum(ops.linear(inner, tensor(second), indices=chosen), rows(weights))
    wanted = np.zeros((TOKENS, 7))
    for t in range(TOKENS):
        for weight, e in zip(weights[t], np.argsort(-scores[t])[:2], strict=True):
            wanted[t] += weight * second[e] @ (first[e] @ x[t] + bias[e])
    expect(out, wanted, 1e-4)


@pytest.mark.parametrize("taps", [1, 4, 16])
def test_conv(expect, rows, tensor, normal, taps):
    x, weight = normal(TOKENS, 19), normal(19, taps)
    wanted = [np.convolve(x[:, c], weight[c, ::-1])[:TOKENS] for c in range(19)]
    expect(ops.conv(rows(x), tensor(weight)), np.transpose(wanted))


def test_a_scan_is_attention_without_a_softmax(expect, rows, normal):
    q, k, v = normal(TOKENS, 2, 5), normal(TOKENS, 2, 5), normal(TOKENS, 4, 3)
    decay = -np.abs(normal(TOKENS, 4))
    elapsed, wanted = decay.cumsum(0), np.empty_like(v)
    for head, shared in enumerate([0, 1, 0, 1]):
        kept = np.tril(np.exp(elapsed[:, None, head] - elapsed[None, :, head]))
        wanted[:, head] = 0.7 * (q[:, shared] @ k[:, shared].T * kept) @ v[:, head]
    inputs = (rows(x.reshape(TOKENS, -1)) for x in (q, k, v, decay))
    expect(ops.scan(*inputs, 5, scale=0.7), wanted.reshape(TOKENS, -1))


def test_the_delta_rule_replaces_what_a_key_held(expect, rows):
    keys, queries = rows([[1, 0], [0, 1], [1, 0], [1, 0]]), rows([[1, 0]] * 4)
    v, decay = rows([[5], [9], [7], [1]]), rows([[0], [0], [0], [math.log(0.5)]])
    out = ops.scan(queries, keys, v, decay, 2, beta=rows([[1], [1], [1], [0.5]]), scale=1)
    expect(out, [[5], [5], [7], [(3.5 + 1) / 2]])


def test_a_sink_takes_a_share(expect, rows, tensor):
    zero, v = rows(np.zeros((3, 16))), rows(np.full((3, 16), 6))
    out = ops.attend(zero, zero, v, 8, sinks=tensor([0, math.log(3)]))
    expect(out, np.repeat([[6 * n / (n + 1), 6 * n / (n + 3)] for n in (1, 2, 3)], 8, 1), 1e-3)


def test_reattend_is_attend_on_the_same_keys(expect, rows, normal):
    q, k, v, later = (rows(normal(TOKENS, width)) for width in (16, 16, 16, 32))
    settings = {"scale": 0.3, "window": 5, "softcap": 2.0}
    first = ops.attend(q, k, v, 8, **settings)
    wanted = interpret([ops.attend(later, k, v, 8, **settings)], range(TOKENS))[0]
    expect(ops.reattend(later, ops.reattend(q, first)), wanted, 5e-3)


def test_attention_that_is_not_causal_sees_as_far_ahead(rows):
    zero, v = rows(np.zeros((4, 1))), rows([[0], [3], [6], [30]])
    both = [ops.attend(zero, zero, v, 1, causal=False, window=window) for window in (0, 2)]
    np.testing.assert_allclose(
        np.hstack(interpret(both, range(4))).T, [[9.75] * 4, [1.5, 3, 13, 18]]
    )


def test_nodes_say_what_they_use_and_whether_they_mix_tokens(rows, tensor):
    x, taps, stack, bias = (
        rows([[1, 2]]),
        tensor([[1], [2]]),
        tensor([[[1, 2]]] * 2),
        tensor([[1]] * 2),
    )
    mixed = ops.conv(x, taps)
    out = ops.linear(mixed, stack, bias, indices=ops.top_k(x, 1))
    graph = values.ordered([out])
    assert [t for value in graph for t in value.matrices] == [x.weight, stack]
    assert [t for value in graph for t in value.vectors] == [taps, bias]
    assert [value for value in graph if value.mixes_tokens] == [mixed]
    assert out.describe() == ("linear", "w F32 + bias, 1 of 2")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("add(x, two)", r"differ in width: 6 \(from w\) and 2"),
        ("divide(position(), x)", "differ in width: 1 and 6"),
        ("mul(x, two, head_size=2)", "a value for each head of 2"),
        ("add(x, 'one')", "expected a graph value, not str"),
        ("constant(tensor([[1], [2]]))", r"shape \(2, 1\); expected one row"),
        ("embed(tensor([[1]]), two)", "must be one wide"),
        ("split(x, [2, 2])", r"is not parts of \[2, 2\]"),
        ("split(x, [6, 0])", "size of a part must be from 1"),
        ("concat([x, two], heads=3)", "is not 3 heads"),
        ("concat([])", "needs a list of values"),
        ("layer_norm(x, None, tensor([1, 2]), 0)", r"expected \(6,\)"),
        ("rms_norm(x, None, 0, size=4)", "runs of 4"),
        ("clamp(x, 1, 0)", "high must be at least 1"),
        ("top_k(x, 7)", "from 1 to 6, not 7"),
        ("take(x, two)", "must be a result of top_k"),
        ("take(two, top_k(x, 1))", "chose among 6"),
        ("linear(x, tensor([[1] * 6]), indices=top_k(x, 1))", "expected a stack"),
        ("linear(x, tensor([[[1] * 4]] * 2), indices=top_k(two, 2))", r"expected \(2, 1, 6\)"),
        ("weighted_sum(two, x)", "is not 6 blocks"),
        ("conv(x, tensor([[1, 2]]))", r"expected \(6, 2\)"),
        ("conv(two, tensor([[1] * 17] * 2))", "taps in w must be from 1 to 16"),
        ("scan(x, x, x, two, 2)", "multiple of its 3 key heads"),
        ("scan(x, x, x, two, 3, beta=x)", "decay and beta differ in width"),
        ("attend(x, x, x, 2, sinks=tensor([0]))", r"expected \(3,\)"),
        ("reattend(x, x)", "needs a result of attend"),
        ("reattend(two, attend(x, x, x, 2))", "1 query heads cannot share 3"),
    ],
)
def test_a_mistake_is_named(call, message, rows, tensor):
    names = {"x": rows([range(6)]), "two": rows([[1, 2]]), "tensor": tensor}
    with pytest.raises((InputError, ModelError), match=message):
        eval(call, vars(ops) | names)
