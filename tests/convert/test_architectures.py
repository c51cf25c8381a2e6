"""Each family with experts, recurrence or an encoder converts to transformers' outputs."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hf_folders import edit_json, gguf_contents, gguf_logits, write_json, write_pooling
from nopal.convert.pipeline import convert_folder, convert_gguf
from nopal.errors import ModelError
from nopal.files import ModelFile
from tiny_transformers import DECODERS, IDS, SIZES, YARN, build, error, outputs, save

FAMILIES = [name for name in DECODERS if name not in ("llama", "phi3")]


def converted(folder, kind="F16"):
    return convert_folder(folder, folder / "out.gguf", kind, force=True).path


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, tmp_path):
    model = build(name)
    expected = outputs(model)
    first = converted(save(model, tmp_path / "saved"))
    assert error(gguf_logits(first, IDS), expected) < 1e-3
    # The tensors as transformers holds them, and a config that leaves out every default.
    folder = save(model, tmp_path / "terse", save_original_format=False)
    write_json(folder / "config.json", {"model_type": name.split()[0], **SIZES, **DECODERS[name]})
    assert error(gguf_logits(converted(folder), IDS), expected) < 1e-3


# llama.cpp reads none of the keys that the unusual variants need, nor gpt-oss's untruncated YaRN.
# The build that is tested is older than Qwen4 and LFM3.
@pytest.mark.parametrize(
    "name", [n for n in FAMILIES if not re.search("unusual|raw weights|gpt_oss|qwen4|lfm3", n)]
)
def test_llama_cpp_gives_transformers_logits(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    model = build(name)
    path = converted(save(model, tmp_path))
    theirs = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    theirs.eval(IDS)
    assert error(np.array(theirs.scores[: len(IDS)]), outputs(model)) < 2e-2


@pytest.mark.parametrize(
    ("name", "outer", "prefix"),
    [
        ("gemma3_text", "gemma3", "language_model.model."),
        ("gemma4_text", "gemma4", "model.language_model."),
        ("qwen3_5_text", "qwen3_5", "model.language_model."),
        ("qwen4_exp_text", "qwen4_exp", "model.language_model."),
        ("lfm3", "lfm3_vl", "model.language_model."),
        ("ministral3", "mistral3", "language_model.model."),
    ],
)
def test_a_model_that_sees_converts_to_its_language_model(name, outer, prefix, tmp_path):
    folder = save(build(name), tmp_path)
    alone = gguf_contents(converted(folder))
    weights = load_file(folder / "model.safetensors")
    weights = {k.replace("language_model.", ""): v for k, v in weights.items()}
    weights = {
        k.replace("model.", prefix, 1) if "lm_" not in k else k: v for k, v in weights.items()
    }
    weights |= {f"{tower}.0.weight": np.ones(4, np.float32) for tower in ("vision_tower", "mtp")}
    save_file(weights, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", {"model_type": outer, "text_config": text})
    np.testing.assert_equal(gguf_contents(converted(folder)), alone)


def test_mxfp4_experts_are_kept_exactly(tmp_path):
    torch = pytest.importorskip("torch")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, random = build("gpt_oss"), np.random.default_rng(0)
    folder = save(model, tmp_path)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, columns, rows = weights.pop(name).shape
        blocks = random.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
        scales = random.integers(120, 124, blocks.shape[:-1], np.uint8)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        model.state_dict()[name].copy_(values)
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert error(gguf_logits(converted(folder), IDS), outputs(model)) < 1e-3
    again = convert_gguf(folder / "out.gguf", tmp_path / "again.gguf", "Q4_K_M").path
    with ModelFile(folder / "out.gguf") as first, ModelFile(again) as second:
        a, b = (file.tensors["blk.1.ffn_up_exps.weight"] for file in (first, second))
        assert (a.type.name, b.type.name, a.raw().tobytes()) == (
            "MXFP4",
            "MXFP4",
            b.raw().tobytes(),
        )


@pytest.mark.parametrize(
    ("name", "head"),
    [("bert", "AutoModel"), ("bert", "AutoModelForMaskedLM"), ("nomic_bert", "AutoModel")],
)
def test_an_encoder_gives_transformers_hidden_states(name, head, tmp_path):
    model = build(name, {"layer_norm_eps": 1e-3, "num_key_value_heads": None}, head)
    folder = save(model, tmp_path)
    write_pooling(folder, {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}, 48)
    assert error(gguf_logits(converted(folder), IDS), outputs(model.base_model)) < 1e-3
    metadata, tensors = gguf_contents(folder / "out.gguf")
    arch = metadata["general.architecture"]
    assert (metadata[f"{arch}.pooling_type"], metadata[f"{arch}.context_length"]) == (2, 48)
    assert name != "bert" or len(tensors["position_embd.weight"]) == 48


def test_nomics_own_spelling_of_a_config(tmp_path):
    model = build("nomic_bert", {"rope_theta": 50.0}, "AutoModel")
    folder = save(model, tmp_path)
    sizes = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 96, "rotary_emb_base": 50}
    write_json(folder / "config.json", {"model_type": "nomic_bert", **sizes})
    assert error(gguf_logits(converted(folder), IDS), outputs(model)) < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen3_5_text", {"linear_num_value_heads": 4}, "does not agree with config.json"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "cannot share"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "EmbeddingGemma's dense layers"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        (
            "gemma3_text",
            {
                "rope_scaling": None,
                "rope_parameters": {
                    "full_attention": {"rope_theta": 9.0},
                    "sliding_attention": {"rope_theta": 9.0, "rope_type": "linear", "factor": 2},
                },
            },
            "scales the RoPE of its sliding_attention",
        ),
        ("qwen4_exp_text", {"output_gate_type": "silu"}, "output_gate_type"),
        ("qwen4_exp_text", {"ple_layer_ids": [1, 2]}, "ple_layer_ids"),
        ("qwen3_next", {"linear_num_value_heads": 4}, "does not agree with config.json"),
        ("deepseek_v3", {"v_head_dim": 32}, "does not agree with config.json"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 2}}, "mscale"),
        ("granitemoehybrid", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "layer_types"),
    ],
)
def test_what_a_gguf_cannot_say_is_refused_by_name(name, changes, message, tmp_path):
    folder = save(build(name), tmp_path)
    config = {"model_type": name, **SIZES, **DECODERS[name], **changes}
    write_json(folder / "config.json", config)
    with pytest.raises(ModelError, match=message):
        converted(folder)


def test_a_missing_expert_is_named(tmp_path):
    folder = save(build("mixtral"), tmp_path)
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks expert 2 of blk\.1\.ffn_up_exps"):
        converted(folder)
