"""Files that hold a model otherwise than our converter does, and files that lack something."""

import re

import gguf
import numpy as np
import pytest

import nopal
from hf_folders import gguf_logits
from nopal.convert.pipeline import convert_folder, convert_gguf
from nopal.convert.writer import Pending, write_gguf
from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from nopal.testing import TinyModel, tiny_model
from tiny_transformers import DECODERS, IDS, build, error, outputs, save

NEEDED = re.compile(r"used_count|kv_lora|ssm\.[gist]|hyper|indexer|sliding|ple\.(h|n|e|layer_)")
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def converted(name, folder):
    """The transformers model, and its GGUF's contents."""
    original = build(name)
    with ModelFile(convert_folder(save(original, folder), folder / "out.gguf", "F16").path) as file:
        keys = {k.replace(file.architecture + ".", "{arch}."): v for k, v in file.metadata.items()}
        return original, TinyModel(keys, {name: t.array() for name, t in file.tensors.items()})


def written(model, path, blocks=()):
    """`blocks` are tensors as bytes of NVFP4."""

    def pending(name, values):
        kept = name in blocks
        chunk = blocks[name] if kept else np.float32(values).reshape(-1, values.shape[-1])
        return Pending(
            name, values.shape, NVFP4 if kept else gguf.GGMLQuantizationType.F32, lambda: [chunk]
        )

    architecture = model.metadata["general.architecture"]
    keys = {key.replace("{arch}", architecture): value for key, value in model.metadata.items()}
    with path.open("w+b") as file:
        write_gguf(
            file, keys, [pending(*item) for item in model.tensors.items()], 0, lambda _: None, 1
        )
    return path


def logits(path):
    with nopal.load(path, threads=2) as model:
        return model.session().eval(IDS, all_logits=True)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_an_old_file_has_one_matrix_for_keys_and_values(kind, tmp_path):
    original, model = converted("deepseek_v2", tmp_path)
    for layer in range(2):
        del (
            model.tensors[f"blk.{layer}.attn_k_b.weight"],
            model.tensors[f"blk.{layer}.attn_v_b.weight"],
        )
        both = original.model.layers[layer].self_attn.kv_b_proj.weight
        model.tensors[f"blk.{layer}.attn_kv_b.weight"] = both.detach().numpy()
    for role in ("key", "value"):
        key = f"{{arch}}.attention.{role}_length"
        model.metadata[key] = model.metadata.pop(key + "_mla")
    model.metadata["{arch}.attention.head_count_kv"] = 4
    del model.metadata["{arch}.expert_gating_func"]
    path = written(model, tmp_path / "old.gguf")
    assert error(gguf_logits(path, IDS), outputs(original)) < 1e-3
    if kind != "F32":
        path = convert_gguf(path, tmp_path / "small.gguf", kind).path
    # Rounding may tip a token's choice of experts, so the typical position is compared.
    errors = [error(a, b) for a, b in zip(logits(path), outputs(original), strict=True)]
    assert np.median(errors) < {"F32": 0.002, "Q8_0": 0.04}[kind]


def test_an_early_qwen3_next_has_one_input_matrix(tmp_path):
    original, model = converted("qwen3_next", tmp_path)
    del model.tensors["blk.0.attn_qkv.weight"], model.tensors["blk.0.attn_gate.weight"]
    fused = original.model.layers[0].linear_attn.in_proj_qkvz.weight
    model.tensors["blk.0.ssm_in.weight"] = fused.detach().numpy()
    assert (
        error(gguf_logits(written(model, tmp_path / "early.gguf"), IDS), outputs(original)) < 1e-3
    )


def test_glm_needs_no_gating_key_and_its_draft_layer_does_not_run(tmp_path):
    original, model = converted("glm4_moe_lite", tmp_path)
    del model.metadata["{arch}.expert_gating_func"]
    model.metadata |= {"{arch}.block_count": 3, "{arch}.nextn_predict_layers": 1}
    model.add("blk.2.nextn.eh_proj.weight", 64, 128)
    assert error(gguf_logits(written(model, tmp_path / "glm.gguf"), IDS), outputs(original)) < 1e-3


def test_qwen4_may_join_the_two_products_of_its_streams(tmp_path):
    original, model = converted("qwen4_exp_text", tmp_path)
    for name in [name for name in model.tensors if name.endswith("_inject.weight")]:
        rows = [model.tensors.pop(name.replace("inject", part)) for part in ("down", "inject")]
        model.tensors[name.replace("inject", "down_inject")] = np.concatenate(rows)
    assert (
        error(gguf_logits(written(model, tmp_path / "fused.gguf"), IDS), outputs(original)) < 1e-3
    )


@pytest.mark.filterwarnings("ignore:there is no kernel")
@pytest.mark.parametrize("experts", [0, 3])
def test_each_matrix_of_nvfp4_is_scaled(experts, tmp_path):
    random, blocks = np.random.default_rng(0), {}
    model, twin = (tiny_model("llama", ffn=128, experts=experts) for _ in range(2))
    for name, values in twin.tensors.items():
        if values.ndim > 1 and "gate_inp" not in name:
            data = random.integers(0, 256, (values.size // 64, 36), np.uint8)
            data[:, :4] = random.integers(0x60, 0x68, (len(data), 4))  # each run's own scale
            blocks[name] = data.reshape(-1, values.shape[-1] // 64 * 36)
            scales = random.uniform(5e-4, 1.5e-3, values.shape[:-2] or 1)
            model.tensors[name.replace("weight", "scale")] = scales
            model.tensors[name.replace("weight", "input_scale")] = 7 * scales
            whole = gguf.quants.dequantize(blocks[name], NVFP4).reshape(values.shape)
            twin.tensors[name] = whole * scales.reshape(-1, *[1] * (values.ndim - 1))
    for each in (model, twin):  # which is added after the scale
        each.tensors["blk.0.attn_v.bias"] = np.linspace(-1, 1, 32)
    path, wanted = (
        written(model, tmp_path / "a.gguf", blocks),
        gguf_logits(written(twin, tmp_path / "b.gguf"), IDS),
    )
    assert error(gguf_logits(path, IDS), wanted) < 1e-4
    assert np.median([error(a, b) for a, b in zip(logits(path), wanted, strict=True)]) < 0.03


def test_a_scale_of_another_shape_is_refused(tmp_path):
    model = tiny_model("llama")
    model.add("blk.0.attn_q.scale", 64)
    with pytest.raises(ModelError, match=r"attn_q\.scale has shape \(64,\); expected one value"):
        nopal.load(model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 0}),
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 2}),
        ("lfm3", {}),
        ("qwen3_next", {}),
        ("qwen4_exp_text", {}),
    ],
)
def test_whatever_a_file_lacks_is_named(name, settings, tmp_path):
    folder = save(build(name, DECODERS[name] | settings), tmp_path)
    with ModelFile(convert_folder(folder, folder / "out.gguf", "F16").path) as file:
        hooks, tensors, metadata = hooks_for(file), file.tensors, file.metadata
        for missing in tensors.keys() - {"output.weight"}:  # without which a model is tied
            file.tensors = {name: tensor for name, tensor in tensors.items() if name != missing}
            with pytest.raises(ModelError, match=f"lacks the tensor {re.escape(missing)}"):
                build_network(file, hooks)
        file.tensors = tensors
        for missing in filter(NEEDED.search, metadata):
            file.metadata = {key: value for key, value in metadata.items() if key != missing}
            with pytest.raises(ModelError, match=f"lacks the metadata key {re.escape(missing)}"):
                build_network(file, hooks)
