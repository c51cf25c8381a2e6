"""The matrix kernels, against the gguf package's dequantization and numpy's product."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as T

import nopal
from graphs import engine_for, run, tensors_of
from matrices import FLOATS, SCALES, random_matrix
from nopal.engine.native import ffi, lib
from nopal.graph import ops
from nopal.graph.interpreter import interpret

CODEBOOKS = [T.IQ1_S, T.IQ1_M, T.IQ2_XXS, T.IQ2_XS, T.IQ2_S, T.IQ3_XXS, T.IQ3_S]
each_type = pytest.mark.parametrize("kind", [*FLOATS, *SCALES], ids=lambda kind: kind.name)
each_quantized_type = pytest.mark.parametrize("kind", SCALES, ids=lambda kind: kind.name)


def shapes(kind):
    """Tokens, rows and columns, none of them a whole tile or chunk where the type allows."""
    block = GGML_QUANT_SIZES[kind][0]
    columns = {1: (1, 37, 301), 256: (256, 256, 768)}.get(block, (block, 3 * block, 11 * block))
    return zip((1, 7, 13), (1, 33, 70), columns, strict=True)


def exact_inputs(rng, tokens, columns):
    """Rows that quantize without loss: each stretch of 256 holds only -s and s."""
    sizes = rng.uniform(0.1, 10, (tokens, -(-columns // 256))).repeat(256, axis=1)
    return np.float32(rng.choice([-1, 1], (tokens, columns)) * sizes[:, :columns])


def product(folder, x, matrix):
    t = tensors_of(folder, x=x, w=matrix)
    return run(ops.linear(ops.embed(t["x"]), t["w"]), len(x)), t["w"].array().astype(np.float64)


def assert_exact(got, x, w):
    assert (np.abs(got - x @ w.T) <= 2e-6 * (np.abs(x) @ np.abs(w).T) + 1e-30).all()


@each_type
def test_a_product_is_exact_when_its_inputs_quantize_exactly(isa, kind, tmp_path):
    rng = np.random.default_rng(0)
    for tokens, rows, columns in shapes(kind):
        x = exact_inputs(rng, tokens, columns)
        got, w = product(tmp_path, x, random_matrix(rng, kind, rows, columns))
        assert_exact(got, x, w)


@each_quantized_type
def test_the_largest_codes_and_activations_do_not_overflow(isa, kind, tmp_path):
    rng = np.random.default_rng(1)
    x = np.float32([np.ones(256), -np.ones(256), np.tile([1, 1, -1, -1], 64), np.zeros(256)])
    rows = [random_matrix(rng, kind, 1, 256, fill)[0] for fill in (0x00, 0x7F, 0x80, 0xFF)]
    got, w = product(tmp_path, x, (np.concatenate(rows), kind))
    assert_exact(got, x, w)


@pytest.mark.parametrize("kind", [T.Q8_0, T.IQ4_NL, T.IQ4_XS], ids=lambda kind: kind.name)
def test_whole_byte_weights_overflow_on_no_pattern_of_large_activations(isa, kind, tmp_path):
    rng = np.random.default_rng(8)
    patterns = np.unpackbits(np.arange(1, 256, dtype=np.uint8)[:, None], axis=1).reshape(-1, 4, 2)
    x = np.tile(np.tile(patterns, 2).reshape(-1, 16), 16) * rng.choice([-1, 1], (255, 1))
    rows = [random_matrix(rng, kind, 1, 256, fill)[0] for fill in (0x00, 0x7F, 0x80, 0xFF)]
    got, w = product(tmp_path, np.float32(x), (np.concatenate(rows), kind))
    half_a_step = 0.5 / 31  # the coarsest: eight equal activations that share 248 levels
    assert (np.abs(got - x @ w.T) <= half_a_step * (np.abs(x) @ np.abs(w).T)).all()


@each_quantized_type
def test_other_inputs_lose_no_more_than_rounding_to_int8(isa, kind, tmp_path):
    rng = np.random.default_rng(2)
    x = rng.standard_t(3, (9, 512)).astype(np.float32)
    got, w = product(tmp_path, x, random_matrix(rng, kind, 64, 512))
    blocks = x.reshape(9, -1, GGML_QUANT_SIZES[kind][0])
    step = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    rounded = (np.round(blocks / step) * step).reshape(x.shape)
    assert np.linalg.norm(got - x @ w.T) <= 1.02 * np.linalg.norm((rounded - x) @ w.T)


@each_type
def test_an_embedding_is_the_dequantized_row(isa, kind, tmp_path):
    _, rows, columns = list(shapes(kind))[-1]
    matrix = random_matrix(np.random.default_rng(3), kind, rows, columns)
    table = tensors_of(tmp_path, table=matrix)["table"]
    np.testing.assert_allclose(run(ops.embed(table), rows), table.array(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", CODEBOOKS, ids=lambda kind: kind.name)
def test_every_entry_of_a_codebook_is_read_exactly(kind, tmp_path):
    """There are 32,768 draws or more, from 2,048 entries or fewer."""
    matrix = random_matrix(np.random.default_rng(11), kind, 256, 1024)
    table = tensors_of(tmp_path, table=matrix)["table"]
    want = table.array()
    np.testing.assert_array_equal(run(ops.embed(table), 256), want)


@pytest.mark.parametrize("kind", CODEBOOKS, ids=lambda kind: kind.name)
def test_activations_that_follow_the_signs_of_the_weights_do_not_overflow(isa, kind, tmp_path):
    matrix = random_matrix(np.random.default_rng(12), kind, 64, 512)
    x = np.sign(dequantize(*matrix))
    got, w = product(tmp_path, x, matrix)
    assert_exact(got, x, w)


@each_quantized_type
def test_experts_of_every_type(isa, kind, tmp_path):
    rng = np.random.default_rng(13)
    stack = random_matrix(rng, kind, 3 * 40, 256)[0].reshape(3, 40, -1), kind
    x, scores = exact_inputs(rng, 40, 256), rng.random((40, 3))
    t = tensors_of(tmp_path, x=x, scores=scores, w=stack)
    chosen = ops.top_k(ops.embed(t["scores"]), 1)
    got = run(ops.linear(ops.embed(t["x"]), t["w"], indices=chosen), 40)
    for expert, w in enumerate(np.float64(dequantize(*stack))):
        mine = scores.argmax(axis=1) == expert
        assert_exact(got[mine], x[mine], w)


@each_type
@pytest.mark.parametrize("rows", [1, 32, 45])
def test_packing_writes_every_byte_of_its_panels_and_no_other(kind, rows):
    for columns in (768, 1024):
        source = ffi.from_buffer(
            "uint8_t[]", random_matrix(np.random.default_rng(14), kind, rows, columns)[0]
        )
        size = -(-rows // lib.NP_PANEL) * lib.np_panel_bytes(kind, columns)
        clean, dirty = np.zeros(size + 64, np.uint8), np.full(size + 64, 255, np.uint8)
        for panels in (clean, dirty):
            lib.np_pack(kind, source, rows, columns, ffi.from_buffer("uint8_t[]", panels))
        np.testing.assert_array_equal(np.flatnonzero(clean != dirty), size + np.arange(64))


def test_every_finite_f16_is_read_exactly(isa, tmp_path):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(62, -1)
    table = tensors_of(tmp_path, table=(halves, T.F16))["table"]
    np.testing.assert_array_equal(run(ops.embed(table), 62), np.float32(halves))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_fused_stages_equal_the_interpreter(isa, threads, tmp_path):
    rng = np.random.default_rng(4)
    sizes = {"x": (70, 45), "norm": 45, "gate": (77, 45), "up": (77, 45), "down": (45, 77)}
    sizes |= {"gate_bias": 77, "up_bias": 77, "down_bias": 45}
    t = tensors_of(tmp_path, **{name: rng.normal(0, 0.3, size) for name, size in sizes.items()})
    x = ops.embed(t["x"])
    h = ops.rms_norm(x, t["norm"], 1e-5)
    gate = ops.activate(ops.linear(h, t["gate"], t["gate_bias"]), "silu")
    gated = ops.mul(ops.linear(h, t["up"], t["up_bias"]), gate)
    out = ops.add(ops.linear(gated, t["down"], t["down_bias"]), x)
    want = interpret([out], range(70))[0]
    np.testing.assert_allclose(run(out, 70, threads=threads), want, atol=2e-6 * np.abs(want).max())


@each_type
def test_no_way_to_read_and_no_size_of_step_changes_a_bit(isa, kind, tmp_path, monkeypatch):
    rng = np.random.default_rng(9)
    columns = {1: 141, 32: 288, 64: 320, 256: 512}[GGML_QUANT_SIZES[kind][0]]
    x = exact_inputs(rng, 14, columns)
    t = tensors_of(tmp_path, x=x, w=random_matrix(rng, kind, 18 * 32 - 5, columns))
    out = ops.linear(ops.embed(t["x"]), t["w"])
    expected = run(out, 14)
    assert_exact(expected, x, np.float64(t["w"].array()))
    for reading in ("1,2048,0", "2,0,8192", "4,1024,4096"):
        monkeypatch.setenv("NOPAL_READ", reading)
        engine = engine_for(out, 14, threads=1)
        for count in range(1, 14):
            (found,) = engine.evaluate(engine.sequence(), list(range(count)), all_rows=True)
            np.testing.assert_array_equal(found, expected[:count])


@pytest.mark.parametrize(
    "kinds",
    [(T.Q4_K, T.Q4_K), (T.Q4_K, T.Q6_K), (T.IQ2_XXS, T.IQ2_XS)],
    ids=["same", "mixed", "low"],
)
@pytest.mark.parametrize("streams", [1, 2, 4])
def test_gated_experts_in_several_streams(isa, kinds, streams, tmp_path, monkeypatch):
    monkeypatch.setenv("NOPAL_READ", f"{streams},0,0")
    rng, stacks = np.random.default_rng(10), {}
    for name, kind in zip(("gate", "up"), kinds, strict=True):
        stacks[name] = random_matrix(rng, kind, 3 * 150, 256)[0].reshape(3, 150, -1), kind
    t = tensors_of(tmp_path, x=exact_inputs(rng, 40, 256), scores=rng.random((40, 3)), **stacks)
    x, chosen = ops.embed(t["x"]), ops.top_k(ops.embed(t["scores"]), 2)
    gate, up = (ops.linear(x, t[name], indices=chosen) for name in stacks)
    out = ops.mul(ops.activate(gate, "relu"), up)
    want = interpret([out], range(40))[0]
    np.testing.assert_allclose(run(out, 40, threads=1), want, atol=1e-5 * np.abs(want).max())


def test_one_stage_multiplies_matrices_of_different_types(isa, tmp_path):
    rng = np.random.default_rng(5)
    kinds = {"a": T.Q4_K, "b": T.Q6_K, "c": T.Q4_K, "d": T.F16}
    x = exact_inputs(rng, 5, 512)
    t = tensors_of(tmp_path, x=x, **{n: random_matrix(rng, k, 40, 512) for n, k in kinds.items()})
    rows = ops.embed(t["x"])
    a, b, c, d = (ops.scale(ops.linear(rows, t[name]), 1) for name in kinds)
    got = run(ops.add(ops.add(a, b), ops.add(c, d)), 5)
    assert_exact(got, np.tile(x, 4), np.hstack([np.float64(t[name].array()) for name in kinds]))


def test_a_type_that_cannot_be_dequantized_is_refused(tmp_path):
    matrix = np.zeros((2, GGML_QUANT_SIZES[T.Q8_K][1]), np.uint8), T.Q8_K
    with pytest.raises(nopal.ModelError, match="w has type Q8_K"):
        product(tmp_path, np.ones((1, 256)), matrix)


@each_quantized_type
def test_many_tokens_get_the_bits_of_one_and_amx_those_of_avx512(isa, kind, tmp_path, monkeypatch):
    rng = np.random.default_rng(15)
    columns = {32: 416, 64: 448, 256: 512}[GGML_QUANT_SIZES[kind][0]]
    t = tensors_of(
        tmp_path, x=rng.standard_t(3, (37, columns)), w=random_matrix(rng, kind, 40, columns)
    )
    out = ops.linear(ops.embed(t["x"]), t["w"])
    together = run(out, 37)
    monkeypatch.setenv("NOPAL_ISA", "avx512" if isa == "amx" else isa)
    engine = engine_for(out, 37, threads=1)
    for token in (0, 15, 16, 31, 36):
        np.testing.assert_array_equal(
            engine.evaluate(engine.sequence(), [token])[0][0], together[token]
        )
