"""`nopal check` passes a right port, and names the stage where a wrong one goes astray."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from commands import failure, invoke, output, parsed
from hf_folders import random_weights, write_folder
from nopal.files import ModelFile
from nopal.plugin import hookimpl, ops
from nopal.testing import tiny_model
from nopal.tools.debug.compare import compare

LONG_ROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 2, 8).tolist(),
    "long_factor": np.linspace(1.5, 9, 8).tolist(),
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "phi3": {"original_max_position_embeddings": 32, "rope_scaling": LONG_ROPE, "pad_token_id": 1},
}


def checkpoint(folder, family, seed=0, **changes):
    weights = random_weights(seed, **changes)
    if changes.get("tie_word_embeddings"):
        del weights["lm_head.weight"]
    if family == "phi3":
        for layer in range(2):
            for part, names in (("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"])):
                prefix = f"model.layers.{layer}.{part}"
                rows = [weights.pop(f"{prefix}.{name}_proj.weight") for name in names]
                fused = "qkv" if part == "self_attn" else "gate_up"
                weights[f"{prefix}.{fused}_proj.weight"] = np.concatenate(rows)
    return write_folder(folder, weights, model_type=family, **FAMILIES[family], **changes)


@pytest.fixture
def port(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")

    def make(family, type="F16", **changes):
        folder, path = checkpoint(tmp_path / family, family, **changes), tmp_path / "model.gguf"
        output("convert", folder, path, "--type", type, "--snr-floor", 0)
        with ModelFile(path) as file:
            assert file.tensors["blk.0.ffn_down.weight"].type.name == type
        return path, folder

    return make


def first_difference(path, folder, **hooks):
    with ModelFile(path) as file:
        return compare(file, folder, plugins=[SimpleNamespace(**hooks)]).first


@pytest.mark.parametrize("type", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_right_port_passes(port, family, type):
    path, folder = port(family, type)
    report = parsed("check", path, "--against", folder, "--arch", family)
    assert report["first"] is None
    assert report["stages_not_compared"] == report["unmatched_tensors"] == report["untested"] == []
    assert len(report["stages"]) == 2 * 11 + 3
    assert max(stage["error"] for stage in report["stages"]) < 1e-4


def test_tied_embeddings_pass(port):
    path, folder = port("llama", "Q8_0", tie_word_embeddings=True)
    assert "All 25 stages agree on 64 tokens" in output("check", path, "--against", folder)


@pytest.mark.parametrize("type", ["F16", "Q4_0"])
class TestMistakes:
    def test_gate_and_up_with_swapped_names(self, port, type):
        @hookimpl
        def tensor_names():
            return {"gate": "blk.{layer}.ffn_up", "up": "blk.{layer}.ffn_gate"}

        found = first_difference(*port("llama", type), tensor_names=tensor_names)
        assert found == (0, "feed_forward")

    def test_gate_and_up_swapped_in_a_fused_tensor(self, port, type):
        @hookimpl
        def fused_weights():
            return {"gate_up": {"up": range(96), "gate": range(96, 192)}}

        found = first_difference(*port("phi3", type), fused_weights=fused_weights)
        assert found == (0, "feed_forward")

    @pytest.mark.parametrize(("family", "pairing"), [("llama", "halves"), ("phi3", "adjacent")])
    def test_the_wrong_rope_pairing(self, port, type, family, pairing):
        @hookimpl(wrapper=True)
        def rope():
            return replace((yield), pairing=pairing)

        assert first_difference(*port(family, type), rope=rope) == (0, "q_rope")

    @pytest.mark.parametrize(
        ("split", "stage"),
        [
            ({"q": range(64), "v": range(64, 96), "k": range(96, 128)}, "k"),
            ({"k": range(32), "v": range(32, 64), "q": range(64, 128)}, "q"),
        ],
    )
    def test_a_wrong_qkv_split(self, port, type, split, stage):
        @hookimpl
        def fused_weights():
            return {"qkv": split}

        assert first_difference(*port("phi3", type), fused_weights=fused_weights) == (0, stage)

    def test_one_percent_in_a_later_layer(self, port, type):
        @hookimpl(wrapper=True)
        def attention(layer):
            return ops.scale((yield), 1.01 if layer.index else 1)

        assert first_difference(*port("llama", type), attention=attention) == (1, "attention")


def test_a_difference_is_named_and_sets_the_status(port):
    path, folder = port("mistral")
    wrong = ("--override-kv", "llama.attention.sliding_window=21")
    result = invoke("check", path, "--against", folder, *wrong)
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1].startswith("First difference: layer 0, attend. Look at")
    assert "layer 0, k_rope" in result.stdout
    result = invoke("check", path, "--against", folder, *wrong, "--json")
    first = json.loads(result.stdout)["first"]
    assert (result.exit_code, first["layer"], first["stage"]) == (1, 0, "attend")


def test_nan_is_a_difference(port):
    @hookimpl(wrapper=True)
    def feed_forward():
        return ops.custom(lambda x: x * np.nan, (yield))

    assert first_difference(*port("llama"), feed_forward=feed_forward) == (0, "feed_forward")


@pytest.mark.parametrize(("family", "what"), [("mistral", "window of 20"), ("phi3", "after 32")])
def test_it_says_what_too_few_tokens_leave_untested(port, family, what):
    path, folder = port(family)
    assert f"{what} tokens. Raise" in output("check", path, "--against", folder, "-n", 20)


def test_other_weights_are_not_taken_for_rounding(port, tmp_path):
    path, _ = port("llama", "Q4_0")
    result = invoke("check", path, "--against", checkpoint(tmp_path / "other", "llama", seed=1))
    assert result.exit_code == 1
    assert "No tensor in the folder matches" in result.stdout
    assert "First difference: embed." in result.stdout


def test_bad_input_is_refused(port, tmp_path):
    path, folder = port("llama")
    deeper = checkpoint(tmp_path / "deeper", "llama", num_hidden_layers=3)
    assert "different models" in failure("check", path, "--against", deeper)
    assert "no config.json" in failure("check", path, "--against", tmp_path)
    assert "does not exist" in failure("check", path, "--against", tmp_path / "absent")
    assert "number of tokens" in failure("check", path, "--against", folder, "-n", 0)
    assert "tolerance" in failure("check", path, "--against", folder, "--tolerance", "nan")
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "transformers cannot run" in failure("check", path, "--against", folder)


def test_without_transformers_it_says_what_to_install(tmp_path, monkeypatch):
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    path = tiny_model("llama").write(tmp_path / "model.gguf")
    message = failure("check", path, "--against", write_folder(tmp_path / "folder"))
    assert "`check` extra" in message
    assert "pip install torch transformers" in message
