"""A file that would give noise fails at load, with the cause."""

import re

import numpy as np
import pytest

import nopal
from nopal.files import ModelFile
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from nopal.testing import tiny_model
from references import CASES


def refusal(model, folder):
    with pytest.raises(nopal.ModelError) as caught:
        nopal.load(model.write(folder / "model.gguf"))
    return str(caught.value)


@pytest.mark.parametrize("case", ["llama-linear", "phi3-window"])
def test_each_missing_or_misshapen_tensor_is_named(case, tmp_path):
    for name, values in CASES[case].model().tensors.items():
        if name.startswith("blk.0."):
            continue
        for wrong in (None, values[:-1], values[..., :-2], np.stack([values, values])):
            model = CASES[case].model()
            if wrong is not None:
                model.tensors[name] = wrong
            elif name == "output.weight":
                continue  # without it, the embeddings are tied
            else:
                del model.tensors[name]
            assert name in refusal(model, tmp_path)


@pytest.mark.parametrize("name", ["blk.0.attn_q_norm.weight", "blk.2.attn_norm.weight", "x.bias"])
def test_an_unused_tensor_is_named(name, tmp_path):
    model = tiny_model("llama")
    model.add(name, 16)
    assert re.search(f"does not use.*{name}", refusal(model, tmp_path))


def test_a_file_that_declares_experts_must_have_them(tmp_path):
    model = tiny_model("llama", metadata={"{arch}.expert_count": 8})
    assert "lacks the tensor blk.0.ffn_gate_inp.weight" in refusal(model, tmp_path)


def test_an_unknown_architecture_is_named(tmp_path):
    assert re.search("'mamba'.*installed: .*llama", refusal(tiny_model("mamba"), tmp_path))


def test_an_unknown_rope_scaling_is_named(tmp_path):
    model = tiny_model("llama", metadata={"{arch}.rope.scaling.type": "dynamic"})
    assert "scaling type 'dynamic'" in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"{arch}.rope.dimension_count": 32}, "rope.dimension_count"),
        ({"{arch}.rope.scaling.type": "yarn", "{arch}.rope.scaling.factor": 1e-30}, "RoPE factor"),
    ],
)
def test_impossible_rope_metadata_is_blamed_on_the_file(metadata, cause, tmp_path):
    assert cause in refusal(tiny_model("llama", metadata=metadata), tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_among_rope_factors_is_refused_without_a_warning(tmp_path):
    model = tiny_model("llama")
    model.tensors["rope_freqs.weight"] = np.full(8, 0x7F800001, np.uint32).view(np.float32)
    assert "positive factor" in refusal(model, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "name"), [("llama", "rope_freqs.weight"), ("phi3", "rope_factors_long.weight")]
)
def test_rope_factors_of_the_wrong_length_are_named(architecture, name, tmp_path):
    model = tiny_model(architecture)
    model.add("rope_factors_short.weight" if architecture == "phi3" else name, 8)
    model.add(name, 7)
    assert name in refusal(model, tmp_path)


@pytest.mark.parametrize(("context", "window"), [(4096, 2047), (131072, 0)])
def test_early_phi3_files_lack_the_window_key(context, window, tmp_path):
    with ModelFile(tiny_model("phi3", context=context).write(tmp_path / "model.gguf")) as file:
        assert build_network(file, hooks_for(file)).config.window == window
