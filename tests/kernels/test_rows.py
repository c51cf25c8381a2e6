"""The ops that work on one row, against the numpy interpreter."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nopal
from graphs import run, tensors_of
from nopal.engine import top_k
from nopal.engine.native import chosen_isa, kernel_sets
from nopal.graph import ops
from nopal.graph.interpreter import ACTIVATIONS, interpret
from nopal.graph.rope import Rope


def assert_matches(out, tokens, tolerance=1e-6):
    want = interpret([out], range(tokens))[0]
    np.testing.assert_allclose(run(out, tokens), want, rtol=2 * tolerance, atol=tolerance)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activations(isa, function, tmp_path):
    x = [*np.linspace(-12, 12, 397), 0, 1e-9, -1e-9, 90, -90, 200, -200, 1e4, -1e4]
    assert_matches(ops.activate(ops.embed(tensors_of(tmp_path, x=[x])["x"]), function), 1)


@pytest.mark.parametrize(("width", "group"), [(1, 1), (67, 67), (131, 131), (35, 7), (128, 64)])
def test_rms_norm_whole_and_by_head(isa, width, group, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, width)) * [[1], [1e3], [1e-4], [0]]
    t = tensors_of(tmp_path, x=x, weight=rng.standard_normal(group))
    assert_matches(ops.rms_norm(ops.embed(t["x"]), t["weight"], 1e-5), 4)


@pytest.mark.parametrize("width", [1, 15, 37])
def test_add_mul_and_scale(isa, width, tmp_path):
    rng = np.random.default_rng(1)
    t = tensors_of(tmp_path, a=rng.normal(size=(5, width)), b=rng.normal(size=(5, width)))
    a, b = ops.embed(t["a"]), ops.embed(t["b"])
    assert_matches(ops.add(ops.mul(ops.add(a, a), b), ops.scale(a, -0.3)), 5)


@pytest.mark.parametrize("pairing", ["adjacent", "halves"])
@pytest.mark.parametrize(("size", "turned"), [(2, 2), (7, 6), (64, 64), (50, 38)])
def test_rope(isa, pairing, size, turned, tmp_path):
    x = tensors_of(tmp_path, x=np.random.default_rng(2).normal(size=(90, 3 * size)))["x"]
    rope = replace(Rope.from_base(1e4, turned, pairing), magnitude=1.2)
    assert_matches(ops.rope(ops.embed(x), rope, size), 90)


def test_a_numpy_op_runs_between_c_ops(isa, tmp_path):
    x = ops.embed(tensors_of(tmp_path, x=np.random.default_rng(3).normal(size=(6, 9)))["x"])
    out = ops.custom(lambda a, b, c: (a - b * c)[:, :5], x, ops.scale(x, 3), constants=[2], width=5)
    assert_matches(ops.scale(out, 2), 6)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (5, 9), (100, 100), (1003, 1), (49153, 40)])
def test_top_k_is_a_stable_sort(isa, count, k):
    values = np.random.default_rng(4).integers(-200, 200, count).astype(np.float32)
    values[count // 2] = -np.inf
    for logits in (values, np.sort(values)):
        np.testing.assert_array_equal(top_k(logits, k), np.argsort(-logits, kind="stable")[:k])


def test_a_kernel_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("NOPAL_ISA", "mmx")
    with pytest.raises(nopal.InputError, match=r"NOPAL_ISA is 'mmx'.*portable"):
        chosen_isa()
    with pytest.raises(nopal.InputError, match="NOPAL_ISA"):
        top_k(np.zeros(3, np.float32), 1)


def test_the_best_kernel_set_is_the_default(monkeypatch):
    monkeypatch.delenv("NOPAL_ISA", raising=False)
    needs = {
        "avx512": {"avx512_vnni", "avx512bw", "avx512vl"},
        "avxvnni": {"avx_vnni"},
        "avx2": {"avx2", "fma", "f16c"},
        "i8mm": {"asimddp", "i8mm"},
        "dotprod": {"asimddp"},
        "neon": {"asimd"},
        "portable": set(),
    }
    if stated := os.environ.get("NOPAL_TEST_ISAS"):  # an emulator shows its host's /proc
        assert chosen_isa() == stated.split()[0]
    elif (info := Path("/proc/cpuinfo")).exists():
        has = set(info.read_text().split())
        assert list(kernel_sets()) == [name for name, flags in needs.items() if flags <= has]
        assert chosen_isa() == next(iter(kernel_sets()))
    else:
        pytest.skip("reads /proc")
