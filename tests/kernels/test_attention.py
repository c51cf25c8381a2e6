"""Attention and the KV cache, against numpy on keys and values rounded as the cache rounds them."""

import gguf
import numpy as np
import pytest

import nopal
from graphs import engine_for, run, tensors_of
from nopal.graph import ops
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
    def whole_steps(x):
        x = np.round(np.clip(x * 32, -127, 127))
        x[:, ::8] = 127
        return x / 32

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
