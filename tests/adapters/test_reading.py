"""An adapter that PEFT saved gives PEFT's logits, and one that cannot is refused by name."""

import gguf
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from hf_folders import gguf_contents, gguf_logits, write_folder, write_json
from nopal.adapters import read_adapter
from nopal.cli.convert import convert
from nopal.convert.pipeline import convert_folder, convert_gguf
from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.hooks.manager import hooks_for
from tiny_transformers import IDS, build, error, outputs, save

ALL = {"target_modules": "all-linear"}
ADAPTERS = {
    "llama": ALL,
    "llama rslora": {"use_rslora": True},
    "llama patterns": {
        "target_modules": ["q_proj", "k_proj", "down_proj", "lm_head"],
        "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp\.down_proj": 6},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 3, "proj": 100},  # half a name is no match
    },
    "llama layers": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    "phi3": ALL,
    "qwen3_5_text": ALL,
    "gemma4_text": ALL,
    "lfm2": ALL,
    "gpt_oss": {"target_modules": ["q_proj", "o_proj"]},
}


@pytest.mark.filterwarnings("ignore:.*(alpha_pattern keys|save_embedding_layers)")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_adapter_gives_pefts_logits(name, tmp_path):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    model = build(name.split()[0])
    before, folder, adapter = outputs(model), save(model, tmp_path / "base"), tmp_path / "adapter"
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **ADAPTERS[name]))
    for key, values in tuned.named_parameters():
        if "lora_B" in key:
            values.data = torch.randn_like(values) / 8
    tuned.save_pretrained(adapter)
    expected = outputs(tuned.eval())
    assert error(before, expected) > 0.1
    merging = {"lora": adapter, "snr_floor": 200}  # a floor that only F32 reaches
    direct = convert_folder(folder, tmp_path / "direct.gguf", "F16", **merging).path
    assert error(gguf_logits(direct, IDS), expected) < 1e-3
    base = convert_folder(folder, tmp_path / "base.gguf", "F16").path
    second = convert_gguf(base, tmp_path / "second.gguf", "F16", **merging).path
    assert second.read_bytes() == direct.read_bytes()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("base"))
    return convert_folder(folder, folder / "base.gguf", "F16").path


def halves(module="model.layers.1.self_attn.k_proj", rows=32, columns=64, seed=0):
    random = np.random.default_rng(seed)
    return {
        f"base_model.model.{module}.lora_{half}.weight": random.standard_normal(shape, np.float32)
        for half, shape in (("A", (4, columns)), ("B", (rows, 4)))
    }


def write_adapter(folder, weights=None, **settings):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
    write_json(folder / "adapter_config.json", config | settings)
    save_file(halves() if weights is None else weights, folder / "adapter_model.safetensors")
    return folder


def write_gguf(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            value = list(value) if isinstance(value, tuple) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def changes(adapter, base):
    with ModelFile(base) as file:
        pairs = read_adapter(adapter, file, hooks_for(file)).pairs
    assert all(half.dtype == np.float32 for pair in pairs.values() for half in (pair.a, pair.b))
    return {name: pair.b @ pair.a for name, pair in pairs.items()}


@pytest.mark.parametrize("roles", ["qkv", "q", "k", "v", "qv"])
def test_separate_pairs_join_for_a_fused_base(base, tmp_path, roles):
    metadata, tensors = gguf_contents(base)
    rows, weights = {"q": 64, "k": 32, "v": 32}, {}
    for layer in ("blk.0", "blk.1"):
        parts = [tensors.pop(f"{layer}.attn_{role}.weight") for role in rows]
        tensors[f"{layer}.attn_qkv.weight"] = np.concatenate(parts)
    fused = write_gguf(tmp_path / "fused.gguf", metadata, tensors)
    for role in roles:
        weights |= halves(f"model.layers.1.self_attn.{role}_proj", rows[role], seed=ord(role))
    adapter = write_adapter(tmp_path / "adapter", weights)
    apart = changes(adapter, base)
    parts = [apart.get(f"blk.1.attn_{r}.weight", np.zeros((n, 64))) for r, n in rows.items()]
    found = changes(adapter, fused)["blk.1.attn_qkv.weight"]
    np.testing.assert_allclose(found, np.concatenate(parts), atol=1e-5)


HEADER = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}


def test_a_gguf_adapter_is_scaled_by_alpha_over_rank_and_split_to_fit(base, tmp_path):
    a, b = halves(rows=128).values()
    tensors = {"blk.0.attn_qkv.weight.lora_a": a, "blk.0.attn_qkv.weight.lora_b": b}
    path = write_gguf(tmp_path / "a.gguf", HEADER | {"adapter.lora.alpha": 10.0}, tensors)
    found = changes(path, base)
    assert list(found) == [f"blk.0.attn_{role}.weight" for role in "qkv"]
    np.testing.assert_allclose(np.concatenate([*found.values()]), 2.5 * b @ a, atol=1e-5)


@pytest.mark.parametrize(
    ("metadata", "names", "message"),
    [
        ({"general.type": "model"}, "ab", "is a model, not an adapter"),
        ({"general.architecture": "cholla"}, "ab", "its architecture is 'cholla'"),
        ({"adapter.type": "control"}, "ab", "only lora"),
        ({}, "a", r"lacks blk\.0\.attn_k\.weight\.lora_b"),
    ],
)
def test_a_bad_gguf_adapter_is_named(base, tmp_path, metadata, names, message):
    tensors = dict(
        zip((f"blk.0.attn_k.weight.lora_{n}" for n in names), halves().values(), strict=False)
    )
    with pytest.raises(ModelError, match=message):
        changes(write_gguf(tmp_path / "a.gguf", HEADER | metadata, tensors), base)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers_to_transform": 1, "target_modules": ["k_proj"]},
        {"exclude_modules": ["layers.0.self_attn.k_proj"]},
        {"exclude_modules": r".*\.0\..*"},
        {"target_modules": ["layers.1.self_attn.k_proj"]},
    ],
)
def test_weights_that_the_config_leaves_out_are_not_applied(base, tmp_path, settings):
    weights = halves() | halves("model.layers.0.self_attn.k_proj")
    assert list(changes(write_adapter(tmp_path, weights, **settings), base)) == [
        "blk.1.attn_k.weight"
    ]


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"use_dora": True}, None, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "changed the base's weights"),
        ({"peft_type": "IA3"}, None, "'IA3'"),
        ({"r": 8}, None, "gives it rank 8"),
        ({"r": 0}, None, "gives it rank 0"),
        ({"lora_alpha": "8"}, None, "lora_alpha of .* is not a number"),
        ({"alpha_pattern": {"(": 1}}, None, "bad pattern"),
        ({}, {}, "adapts no tensor"),
        ({}, dict([*halves().items()][:1]), "lacks .*lora_B"),
        ({}, halves(columns=48), r"another base model: .* \(32, 48\), .* \(32, 64\)"),
        ({}, halves(rows=30), "another base model"),
        ({}, halves("model.layers.2.mlp.up_proj", 96), r"has no blk\.2\.ffn_up"),
        ({}, halves("transformer.h.0.attn.c_attn"), "has no transformer.h.0"),
        ({}, halves("model.layers.0.mlp.experts.1.up_proj"), "adapts the experts"),
        ({}, {k: v * np.nan for k, v in halves().items()}, "NaN"),
        ({}, {"model.embed_tokens.lora_embedding_A": np.ones(4, "f4")}, "lora_embedding_A"),
        ({}, halves() | {"model.layers.0.mlp.up_proj.bias": np.ones(4, "f4")}, r"up_proj\.bias"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(base, tmp_path, settings, weights, message):
    with pytest.raises(ModelError, match=message):
        changes(write_adapter(tmp_path, weights, **settings), base)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(base, tmp_path, encoding):
    clean, config = changes(write_adapter(tmp_path), base), tmp_path / "adapter_config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    np.testing.assert_equal(changes(config, base), clean)


def test_the_command_merges_and_says_what_an_adapter_alone_lacks(base, tmp_path):
    adapter, output = write_adapter(tmp_path / "adapter"), tmp_path / "out.gguf"
    assert "--lora" in str(CliRunner().invoke(convert, [str(adapter), str(output)]).exception)
    arguments = [str(base), str(output), "--lora", str(adapter), "--type", "F16"]
    CliRunner().invoke(convert, arguments, catch_exceptions=False)
    expected, found = changes(adapter, base), gguf_contents(output)[1]
    for name, values in gguf_contents(base)[1].items():
        np.testing.assert_allclose(
            found[name], values + expected.get(name, 0), rtol=1e-3, atol=1e-4
        )
