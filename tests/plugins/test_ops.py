"""Each general op gives the values that its definition does, and refuses shapes that do not fit."""

import math

import numpy as np
import pytest

import graphs
from nopal.errors import InputError, ModelError
from nopal.graph import values
from nopal.graph.interpreter import interpret
from nopal.plugin import Rope, ops

TOKENS = 21
NGRAMS = "tensor([[1], [2]]), multipliers=[3, 5], boundary=0"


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


def test_each_head_has_its_own_matrix(expect, rows, tensor, normal):
    x, weight = normal(TOKENS, 3, 5), normal(3, 40, 5)
    wanted = np.einsum("thc,hrc->thr", x, weight).reshape(TOKENS, -1)
    expect(ops.linear_heads(rows(x.reshape(TOKENS, -1)), tensor(weight)), wanted)


def test_a_choice_within_the_best_groups(expect, rows):
    x = rows([[9, 0, 1, 6, 5, 2], [1, 1, 1, 0, 7, 0]])
    best = ops.top_k(x, 2, groups=2)
    expect(best, [[0, 2, 3, 4], [0, 1, 4, 3]])
    expect(sums := ops.total(ops.take(x, best), heads=2), [[10, 11], [2, 7]])
    expect(ops.mask(ops.top_k(sums, 1)), [[0, 1], [0, 1]])


def test_comparisons_signs_and_repeats(expect, rows):
    x = rows([[-4, 0, 9]])
    expect(ops.greater(x, 0), [[0, 0, 1]])
    expect(ops.greater(x, rows([[-5, 0, 10]])), [[1, 0, 0]])
    expect(ops.activate(x, "sign"), [[-1, 0, 1]])
    expect(ops.repeat(ops.activate(ops.activate(x, "abs"), "sqrt"), 2), [[2, 0, 3, 2, 0, 3]])


def test_each_run_of_a_norm_may_have_its_own_weights(expect, rows, tensor):
    x, weight = rows([[3, -3, 5, 5]]), tensor([1, 2, 3, 4])
    expect(ops.rms_norm(x, weight, 0, size=2), [[1, -2, 3, 4]])
    expect(ops.layer_norm(rows([[3, -3, 4, 6]]), weight, weight, 0, size=2), [[2, 0, 0, 8]])


def test_a_dilated_convolution_with_a_bias(expect, rows, tensor):
    x = rows([[1], [2], [3], [4], [5], [6]])
    out = ops.conv(x, tensor([[100, 10, 1]]), tensor([0.5]), dilation=2)
    expect(out, [[1.5], [2.5], [13.5], [24.5], [135.5], [246.5]])
    expect(ops.conv(x, [0.5, 0.5]), [[0.5], [1.5], [2.5], [3.5], [4.5], [5.5]])


def test_neighbouring_value_heads_may_share_a_key_head(expect, rows):
    keys, ones = rows([[2, 3]]), rows([[1] * 4])
    expect(ops.scan(keys, keys, ones, ones, 1), [[4, 9, 4, 9]])
    expect(ops.scan(keys, keys, ones, ones, 1, grouped=True), [[4, 4, 9, 9]])


def test_a_shifted_rope_turns_as_at_another_position(expect, rows):
    out = ops.rope(rows([[1, 0]] * 4), Rope((0.5,), "halves"), 2, shift=-3)
    expect(out, [[math.cos(0.5 * p), math.sin(0.5 * p)] for p in range(-3, 1)])


def test_ngrams_are_hashed_back_to_a_boundary(expect, tensor):
    a, b, c = multipliers = [2**63 + 11, 2**40 + 7, 12345]
    heads = {"orders": [2, 3], "offsets": [0, 101], "sizes": [101, 103]}
    table = tensor(np.arange(204)[:, None])
    recent = [(0, 3, 3), (1, 0, 3), (2, 1, 0), (3, 2, 1), (4, 3, 3), (5, 4, 3), (6, 5, 4)]
    pairs = [((x * a ^ y * b) % 2**64, z * c) for x, y, z in recent]
    wanted = [[two % 101, 101 + (two ^ third) % 103] for two, third in pairs]
    expect(ops.embed_ngrams(table, multipliers=multipliers, boundary=3, **heads), wanted)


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
        ("conv(two, tensor([[1] * 65] * 2))", "taps in w must be from 1 to 64"),
        ("scan(x, x, x, two, 2)", "multiple of its 3 key heads"),
        ("scan(x, x, x, two, 3, beta=x)", "decay and beta differ in width"),
        ("attend(x, x, x, 2, sinks=tensor([0]))", r"expected \(3,\)"),
        ("attend(two, two, x, 2)", "values must be 1 heads of at most 2"),
        ("attend(x, x, x, 2, blocks=top_k(x, 1))", "result of choose_blocks"),
        ("attend(x, x, x, 2, window=4, blocks=choose_blocks(x, two, 2, 1))", "no window"),
        ("attend(two, two, choose_blocks(x, two, 2, 2), 2)", "as `blocks`"),
        ("choose_blocks(x, two, 3, 1)", "power of two"),
        ("linear_heads(x, tensor([[[1] * 4]] * 2))", "for 2 heads of 4"),
        ("top_k(x, 1, groups=4)", "is not 4 groups"),
        ("top_k(x, 3, groups=3)", "from 1 to 2, not 3"),
        ("mask(x)", "must be a result of top_k"),
        ("total(x, heads=4)", "is not 4 heads"),
        ("conv(x, [1], tensor([1]))", r"expected \(6,\)"),
        (f"embed_ngrams({NGRAMS}, orders=[3], offsets=[0], sizes=[2])", "order must be"),
        (f"embed_ngrams({NGRAMS}, orders=[2], offsets=[1], sizes=[2])", "number of rows in w"),
        (f"embed_ngrams({NGRAMS}, orders=[2], offsets=[], sizes=[2])", "0 offsets"),
        ("reattend(x, x)", "needs a result of attend"),
        ("reattend(two, attend(x, x, x, 2))", "1 query heads cannot share 3"),
    ],
)
def test_a_mistake_is_named(call, message, rows, tensor):
    names = {"x": rows([range(6)]), "two": rows([[1, 2]]), "tensor": tensor}
    with pytest.raises((InputError, ModelError), match=message):
        eval(call, vars(ops) | names)
