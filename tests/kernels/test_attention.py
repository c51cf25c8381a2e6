"""Attention and the KV cache, against numpy on keys and values rounded as the cache rounds them."""

import gguf
import numpy as np
import pytest

import nopal
from graphs import engine_for, run, tensors_of
from nopal.engine.layout import PAGE, CacheLayout
from nopal.graph import ops, values
from nopal.graph.interpreter import interpret
from nopal.graph.rope import Rope


def inputs(folder, tokens, heads, kv_heads, size, rounding=np.float16):
    rng = np.random.default_rng(0)
    k, v = (rounding(rng.standard_normal((tokens, kv_heads * size), np.float32)) for _ in "kv")
    t = tensors_of(folder, q=2 * rng.standard_normal((tokens, heads * size)), k=k, v=v)
    return [ops.embed(t[name]) for name in "qkv"]


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "size", "options"),
    [
        (1, 1, 1, 1, {}),
        (67, 3, 3, 7, {"scale": 0.9}),
        (70, 10, 2, 96, {}),
        (9, 100, 1, 4, {}),
        (300, 3, 1, 40, {}),
        (130, 4, 2, 16, {"softcap": 3.0}),
        (70, 2, 1, 16, {"window": 1}),
        (140, 2, 2, 16, {"window": 64}),
        (600, 2, 1, 8, {"window": 100}),
        (40, 2, 1, 16, {"window": 10**9}),
    ],
)
def test_attention(isa, tokens, heads, kv_heads, size, options, tmp_path):
    out = ops.attend(*inputs(tmp_path, tokens, heads, kv_heads, size), size, **options)
    np.testing.assert_allclose(run(out, tokens), interpret([out], range(tokens))[0], atol=2e-5)


def test_the_q8_0_cache_rounds_as_the_gguf_package_does(isa, tmp_path):
    def q8_0(x):
        kind = gguf.GGMLQuantizationType.Q8_0
        return gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind)

    got = run(ops.attend(*inputs(tmp_path, 80, 4, 2, 64, np.float32), 64), 80, kv_type="q8_0")
    want = interpret([ops.attend(*inputs(tmp_path, 80, 4, 2, 64, q8_0), 64)], range(80))[0]
    np.testing.assert_allclose(got, want, atol=2e-5)


def test_the_q8_0_cache_takes_a_head_that_is_not_whole_blocks(isa, tmp_path):
    out = ops.attend(*inputs(tmp_path, 70, 2, 2, 40, whole_steps), 40)
    want = interpret([out], range(70))[0]
    np.testing.assert_allclose(run(out, 70, kv_type="q8_0"), want, atol=1e-4)


def test_the_f16_cache_rounds_as_numpy_does(isa, tmp_path):
    rng = np.random.default_rng(1)
    v = np.float32(rng.uniform(-1, 1, (8, 500)) * 10.0 ** rng.uniform(-9, 4.8, (8, 500)))
    v[0, :4] = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 65519]  # ties, and the largest that is finite
    t = tensors_of(tmp_path, zero=np.zeros((8, 500)), v=v)
    zero = ops.embed(t["zero"])
    out = ops.attend(zero, zero, ops.embed(t["v"]), 500, window=1)
    np.testing.assert_array_equal(run(out, 8), np.float32(np.float16(v)))


@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
def test_fused_rope_equals_unfused(isa, pairing, tmp_path):
    q, k, v = inputs(tmp_path, 70, 4, 2, 22)
    rope = Rope.from_base(100.0, 14, pairing)
    fused = ops.attend(ops.rope(q, rope, 22), ops.rope(k, rope, 22), v, 22)
    apart = ops.attend(*(ops.scale(ops.rope(x, rope, 22), 1) for x in (q, k)), v, 22)
    np.testing.assert_array_equal(run(fused, 70), run(apart, 70))


def test_the_thread_count_changes_no_bit(isa, tmp_path):
    out = ops.attend(*inputs(tmp_path, 530, 2, 1, 8), 8)
    np.testing.assert_array_equal(run(out, 530, threads=1), run(out, 530, threads=7))


def test_an_overflowed_token_leaves_nothing_behind_in_the_cache(isa, tmp_path):
    x = np.ones((4, 8))
    x[3] = 1e6  # infinite as f16
    rows = ops.embed(tensors_of(tmp_path, x=x)["x"])
    engine = engine_for(ops.attend(rows, rows, rows, 8), 4)
    engine.evaluate(sequence := engine.sequence(), [0])
    with pytest.raises(nopal.ModelError, match="NaN or infinite"):
        engine.evaluate(sequence, [1, 2, 3])
    np.testing.assert_array_equal(engine.evaluate(sequence, [1])[0][0], np.ones(8))


def table(folder, tokens, rounding=np.float16, **widths):
    rng = np.random.default_rng(2)
    rows = {
        name: rounding(rng.standard_normal((tokens, n), np.float32)) for name, n in widths.items()
    }
    return [ops.embed(tensor) for tensor in tensors_of(folder, **rows).values()]


def whole_steps(x):
    """Values that both kinds of cache hold exactly."""
    x = np.round(np.clip(x * 32, -127, 127))
    x[:, ::8] = 127
    return x / 32


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("viewed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "size", "value_size"),
    [(70, 3, 1, 576, 512), (270, 20, 1, 80, 40), (66, 4, 2, 200, 136), (3, 1, 1, 1024, 8)],
)
def test_values_narrower_than_keys(
    isa, kv_type, viewed, tokens, heads, kv_heads, size, value_size, tmp_path
):
    widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * value_size}
    q, k, v = table(tmp_path, tokens, whole_steps, **widths)
    if viewed:
        v, _ = ops.split(k, [value_size, size - value_size], heads=kv_heads)
    out = ops.attend(q, k, v, size, scale=1 / size)
    apart = ops.attend(q, k, ops.scale(v, 1), size, scale=1 / size)
    want = interpret([apart], range(tokens))[0]
    np.testing.assert_allclose(run(out, tokens, kv_type=kv_type), want, atol=2e-5)
    np.testing.assert_allclose(interpret([out], range(tokens))[0], want, atol=2e-5)


def test_a_latent_is_cached_once_at_its_own_size(tmp_path):
    q, k = table(tmp_path, 1, q=16 * 576, k=576)
    out = ops.attend(q, k, ops.split(k, [512, 64])[0], 576)
    assert CacheLayout(values.ordered([out]), "f16").page_bytes == [PAGE * 576 * 2]


def test_values_cut_from_elsewhere_in_the_keys_are_cached_apart(isa, tmp_path):
    q, k = table(tmp_path, 9, q=32, k=32)
    v = ops.split(k, [8, 24])[1]
    want = interpret([ops.attend(q, k, ops.scale(v, 1), 32)], range(9))[0]
    np.testing.assert_allclose(run(ops.attend(q, k, v, 32), 9), want, atol=2e-5)


@pytest.mark.parametrize(
    ("tokens", "block", "count", "heads"), [(1100, 4, 5, 4), (90, 1, 7, 1), (200, 64, 2, 6)]
)
def test_choose_blocks(isa, tokens, block, count, heads, tmp_path):
    q, k = table(tmp_path, tokens, np.round, q=heads * 6, k=6)  # whole numbers, which often tie
    out = ops.choose_blocks(q, k, block, count)
    np.testing.assert_array_equal(run(out, tokens), interpret([out], range(tokens))[0])


def test_a_query_sees_its_best_blocks_and_the_unfinished_one(isa, tmp_path):
    t = tensors_of(
        tmp_path, one=np.ones((7, 1)), key=[[0], [5], [9], [1], [0], [3], [9]], v=np.eye(7)
    )
    blocks = ops.choose_blocks(ops.embed(t["one"]), ops.embed(t["key"]), 2, 1)
    v = ops.embed(t["v"])
    seen = run(ops.attend(v, v, v, 7, scale=0, blocks=blocks), 7)
    want = [[0], [0, 1], [0, 1, 2], [0, 1], [0, 1, 4], [0, 1], [0, 1, 6]]
    assert [np.flatnonzero(row).tolist() for row in seen] == want


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "block", "count", "viewed"),
    [
        (150, 4, 2, 4, 6, False),
        (340, 2, 1, 8, 34, False),
        (70, 100, 1, 2, 3, True),
        (20, 2, 1, 4, 4, False),
    ],
)
def test_attention_over_chosen_blocks(
    isa, kv_type, tokens, heads, kv_heads, block, count, viewed, tmp_path
):
    q, k, v = table(tmp_path, tokens, whole_steps, q=heads * 40, k=kv_heads * 40, v=kv_heads * 40)
    blocks = ops.choose_blocks(*table(tmp_path, tokens, np.round, q=12, k=6), block, count)
    v = ops.split(k, [32, 8])[0] if viewed else v
    first = ops.attend(q, k, v, 40, scale=0.02, blocks=blocks)
    out = ops.concat([first, ops.reattend(ops.scale(q, -1), first)])
    want = interpret([out], range(tokens))[0]
    np.testing.assert_allclose(run(out, tokens, kv_type=kv_type), want, atol=2e-5)
