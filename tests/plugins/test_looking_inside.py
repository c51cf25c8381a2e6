"""A port's author can see every layer's values, and how its graph was made."""

import numpy as np
import pytest

import nopal
from commands import output
from references import CASES, IDS

STAGES = {
    **{"attention_input": 64, "q": 64, "k": 32, "v": 32, "attention": 64},
    **{"feed_forward_input": 64, "feed_forward": 64, "block": 64},
}


@pytest.fixture
def path(tmp_path):
    return CASES["phi3-longrope"].model().write(tmp_path / "model.gguf", "F32")


@pytest.mark.parametrize("layer", [0, 1])
def test_any_layers_activations_are_arrays_that_fit_together(path, layer):
    with nopal.load(path, threads=1) as model:
        everything = model.activations(IDS[:9])
        found = model.activations(IDS[:9], layers=layer)
    assert {stage: (rows.shape, rows.dtype) for stage, rows in found.items()} == {
        (layer, name): ((9, width), np.float32) for name, width in STAGES.items()
    }
    x = everything[(0, "block") if layer else (None, "embed")]
    total = x + found[layer, "attention"] + found[layer, "feed_forward"]
    np.testing.assert_allclose(found[layer, "block"], total, atol=1e-5)
    qkv = CASES["phi3-longrope"].model().tensors[f"blk.{layer}.attn_qkv.weight"]
    split = np.hstack([found[layer, name] for name in "qkv"])
    np.testing.assert_allclose(split, found[layer, "attention_input"] @ qkv.T, atol=1e-4)


def test_the_graph_shows_ops_fusion_and_who_answered(path):
    sections = output("inspect", path, "--graph").split("\n\n")
    ops, fused, hooks = ([" ".join(row.split()) for row in s.splitlines()[1:]] for s in sections)
    assert len(ops) == 16
    assert ops[1] == "v2 = linear(v1) 64 blk.0.attn_qkv.weight F32"
    assert fused == [
        "1 rms_norm + linear(attn_qkv)",
        "2 rope + cache + attend",
        "3 linear(attn_output) + add",
        "4 rms_norm + linear(ffn_up) + silu + mul",
        "5 linear(ffn_down) + add",
    ]
    assert {"rope phi3", "fused_weights phi3", "attention core"} <= set(hooks)
    assert "tensor_names phi3, core" in hooks
