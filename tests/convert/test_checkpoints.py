"""The forms that a checkpoint comes in, good and bad, and what a plugin can say about one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from hf_folders import (
    CONFIG,
    edit_json,
    gguf_contents,
    random_weights,
    write_folder,
    write_json,
    write_pooling,
)
from nopal.convert.pipeline import convert_folder
from nopal.convert.plan import adjacent_order, plan_for
from nopal.errors import ModelError, PluginError
from nopal.hooks import registry
from nopal.plugin import Architecture, hookimpl
from nopal.plugin.convert import Conversion

UP = "model.layers.1.mlp.up_proj.weight"


def converted(folder, **options):
    output = folder.parent / f"{folder.name}.gguf"
    return convert_folder(folder, output, "F16", force=True, name="tiny", **options).path


def refusal(folder, **options):
    with pytest.raises(ModelError) as caught:
        converted(folder, **options)
    assert list(folder.parent.iterdir()) == [folder]
    return str(caught.value)


@pytest.fixture
def expected(tmp_path_factory):
    return converted(write_folder(tmp_path_factory.mktemp("clean") / "model")).read_bytes()


def test_shards_and_stray_files_change_nothing(tmp_path, expected):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    folder = write_folder(tmp_path / "model", random_weights() | stale, shards=3)
    (folder / "consolidated.safetensors").write_bytes(b"the same weights under other names")
    assert converted(folder).read_bytes() == expected
    (folder / "model.safetensors.index.json").unlink()
    assert converted(folder).read_bytes() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_config_files_as_windows_saves_them(tmp_path, expected, encoding):
    folder = write_folder(tmp_path / "mi modelo ñ", shards=2)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert converted(folder).read_bytes() == expected


def test_converting_needs_no_torch_and_no_utf8_locale(tmp_path, expected):
    folder = write_folder(tmp_path / "mi modelo ñ")
    script = (
        "import pathlib, sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'safetensors']))\n"
        "from nopal.convert.pipeline import convert_folder\n"
        "convert_folder(*map(pathlib.Path, sys.argv[1:]), 'F16')"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, folder, tmp_path / "é.gguf"]
    subprocess.run(command, env=os.environ | ascii_only, check=True)
    named = convert_folder(folder, tmp_path / "plain.gguf", "F16").path
    assert (tmp_path / "é.gguf").read_bytes() == named.read_bytes()
    assert gguf_contents(named)[0]["general.name"] == "mi modelo ñ"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("config.json", b'{"model_type": "llama",}', "config.json is not valid JSON"),
        ("config.json", b"[]", "should hold a JSON object"),
        ("config.json", b"[" * 100_000, "config.json is not valid JSON"),
        ("tokenizer_config.json", '{\n"a": "é"}'.encode("cp1252"), "line 2 has the byte 0xE9"),
        ("tokenizer_config.json", b'{"chat_template": "\\ud800"}', "is not Unicode"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [3]}', "malformed tokenizer"),
        ("added_tokens.json", b'{"<a>": 1e999}', "added_tokens.json: the token id inf"),
        ("generation_config.json", b'{"eos_token_id": ["2"]}', "config.json: the token id '2'"),
        ("generation_config.json", b'{"top_p": "0.9"}', "top_p should be a number"),
        ("modules.json", b'[{"type": "Pooling", "path": "../x"}]', "should list modules"),
        ("chat_template.JINJA", b"{{ x }}", "must be named chat_template.jinja"),
        ("chat_template.jinja", b"", "chat_template.jinja is empty"),
        ("tokenizer.json", b'{"model": {"type": "Unigram"}}', "only BPE"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tokenizer.json", None, "no tokenizer.json or tokenizer.model"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", b"", "not a safetensors file"),
        ("model.safetensors", b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", b'\x08\0\0\0\0\0\0\0{"a": 1}', "entry for a is not valid"),
        ("model.safetensors", None, "no model.safetensors"),
        ("config.json", None, "no config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, data, message):
    folder = write_folder(tmp_path / "model")
    (folder / name).unlink(missing_ok=True)
    if data is not None:
        (folder / name).write_bytes(data)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "saguaro"}, "whose model_type is 'saguaro'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "scaling type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "lacks the RoPE setting factor"),
        ({"rope_scaling": {"type": "yarn", "truncate": False}}, "truncate"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"hidden_size": "64"}, "hidden_size should be int"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor blk.2."),
        ({"num_hidden_layers": 1}, "does not use"),
        ({"num_attention_heads": 0}, "head size"),
        ({"intermediate_size": 10**30}, "cannot store"),
        ({"intermediate_size": 128}, "blk.0.ffn_gate.weight has shape"),
        ({"vocab_size": 400}, "embedding has 352 rows"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, message):
    folder = write_folder(tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"model.layers.0.extra.weight": np.ones(4, np.float32)}, "model.layers.0.extra.weight"),
        ({UP: np.ones((96, 64), np.int8)}, "has type I8"),
        ({UP: np.full((96, 64), np.nan, np.float32)}, "blk.1.ffn_up.weight hold NaN"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, changes, message):
    weights = {name: v for name, v in (random_weights() | changes).items() if v is not None}
    assert message in refusal(write_folder(tmp_path / "model", weights))


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "fp8"])
def test_the_weights_say_whether_a_quantization_config_is_stale(tmp_path, expected, method):
    settings = {"quantization_config": {"quant_method": method}}
    packed = random_weights() | {UP: np.ones((3072, 1), np.uint8)}
    assert "already quantized" in refusal(write_folder(tmp_path / "model", packed, **settings))
    assert converted(write_folder(tmp_path / "model", **settings)).read_bytes() == expected


@pytest.mark.parametrize(("sample", "temperature"), [(True, 0.5), (False, 0.0)])
def test_the_makers_sampling_defaults_are_carried(tmp_path, sample, temperature):
    folder = write_folder(tmp_path / "model")
    given = {"temperature": 0.5, "top_k": 20, "top_p": 1, "min_p": None, "repetition_penalty": 1.25}
    write_json(folder / "generation_config.json", given | {"do_sample": sample})
    metadata, _ = gguf_contents(converted(folder))
    found = {k.rpartition(".")[2]: v for k, v in metadata.items() if ".sampling." in k}
    assert found == {"temp": temperature, "top_k": 20, "top_p": 1.0, "penalty_repeat": 1.25}


def test_a_decoder_that_embeds_keeps_its_pooling_and_needs_no_head(tmp_path):
    weights = {k.removeprefix("model."): v for k, v in random_weights().items() if "lm_" not in k}
    folder = write_folder(tmp_path / "model", weights)
    write_pooling(folder, {"pooling_mode_lasttoken": True, "include_prompt": True}, 100)
    metadata, _ = gguf_contents(converted(folder))
    assert (metadata["llama.pooling_type"], metadata["llama.context_length"]) == (3, 100)


@pytest.mark.parametrize(
    ("pooling", "modules", "message"),
    [
        ({"pooling_mode_max_tokens": True}, (), "max_tokens"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, (), "'cls', 'mean'"),
        ({"pooling_mode": "weightedmean"}, (), "weightedmean"),
        ({"pooling_mode": "mean"}, ("LSTM",), "LSTM"),
    ],
)
def test_an_embedder_that_gguf_cannot_describe_is_refused(tmp_path, pooling, modules, message):
    folder = write_folder(tmp_path / "model")
    write_pooling(folder, pooling, 100, modules)
    assert message in refusal(folder)


def test_a_short_missing_or_outside_shard_is_named(tmp_path):
    folder = write_folder(tmp_path / "model", shards=2)
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is cut short" in refusal(folder)
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {UP: "../other"}})
    assert "files beside it" in refusal(folder)


@pytest.mark.parametrize("kept", [["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_head_is_stored_once(tmp_path, kept):
    weights = random_weights()
    table = weights.pop("model.embed_tokens.weight")
    weights |= {f"{name}.weight": table for name in kept}
    folder = write_folder(tmp_path / "model", weights, tie_word_embeddings=True)
    _, tensors = gguf_contents(converted(folder))
    assert "output.weight" not in tensors
    np.testing.assert_array_equal(tensors["token_embd.weight"], table.astype(np.float16))


def test_a_head_that_differs_is_kept_though_the_config_says_tied(tmp_path):
    folder = write_folder(tmp_path / "model", tie_word_embeddings=True)
    assert "output.weight" in gguf_contents(converted(folder))[1]


def test_the_plan_leads_from_each_gguf_tensor_back_to_its_source(tmp_path):
    size = {"hidden_size": 480, "num_hidden_layers": 1}  # Q takes several chunks
    folder, weights = write_folder(tmp_path / "model", **size), random_weights(**size)
    steps, (_, tensors) = plan_for(folder).steps, gguf_contents(converted(folder))
    paired = {name for name, step in steps.items() if step.paired_head}
    assert paired == {"blk.0.attn_q.weight", "blk.0.attn_k.weight"}
    assert adjacent_order(8, 4).tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    for name, stored in tensors.items():
        source = weights[steps[name].source.name]
        source = source[adjacent_order(len(source), 120)] if name in paired else source
        np.testing.assert_allclose(stored, source, atol=1e-3)


def stranger(name="cholla", extends=None, **fields):
    @hookimpl
    def architecture():
        return Architecture(name, "for a test", extends=extends)

    @hookimpl
    def convert(checkpoint):
        return Conversion(name, **fields) if checkpoint.model_type == "cholla" else None

    @hookimpl
    def project_qkv(x, layer):
        layer.ignore("blk.{layer}.attn_q_norm")

    return SimpleNamespace(architecture=architecture, convert=convert, project_qkv=project_qkv)


def install(monkeypatch, *modules):
    extra = [registry.find(module, registry.ARCHITECTURES) for module in modules]
    monkeypatch.setitem(registry._found, registry.ARCHITECTURES, (*registry.installed(), *extra))


def test_a_plugin_adds_names_keys_transforms_and_a_pre_tokenizer(tmp_path, monkeypatch):
    plugin = stranger(
        names={"model.layers.{layer}.self_attn.q_norm": "blk.{layer}.attn_q_norm", "vision": None},
        metadata={"{arch}.softcap": 30.0, "{arch}.pattern": [True, False], "general.name": None},
        transforms={"*norm.weight": lambda weight: weight + 1},
        pre_tokenizer="spines",
    )
    install(monkeypatch, plugin)
    extra = ("model.layers.1.self_attn.q_norm.weight", "vision.weight")
    weights = random_weights() | {name: np.ones(16, np.float32) for name in extra}
    folder = write_folder(tmp_path / "model", weights, model_type="cholla")
    metadata, tensors = gguf_contents(converted(folder))
    assert (metadata["cholla.softcap"], metadata["cholla.pattern"]) == (30.0, [True, False])
    assert metadata["cholla.block_count"] == CONFIG["num_hidden_layers"]
    assert metadata["tokenizer.ggml.pre"] == "spines"
    assert "general.name" not in metadata
    assert tensors["blk.1.attn_q_norm.weight"].tolist() == [2.0] * 16
    unpermuted = weights["model.layers.0.self_attn.q_proj.weight"].astype(np.float16)
    np.testing.assert_array_equal(tensors["blk.0.attn_q.weight"], unpermuted)


def test_two_converters_need_a_choice_and_leave_other_models_alone(tmp_path, monkeypatch, expected):
    install(monkeypatch, stranger("a", "llama"), stranger("b", "llama"), stranger("c", names=3))
    assert converted(write_folder(tmp_path / "llama")).read_bytes() == expected
    folder = write_folder(tmp_path / "model", model_type="cholla")
    with pytest.raises(PluginError, match="'a' and 'b' each convert"):
        converted(folder)
    assert gguf_contents(converted(folder, arch="b"))[0]["general.architecture"] == "b"


def test_a_plugin_may_spell_out_the_names_of_a_language_tower(tmp_path):
    weights = {f"language_model.{name}": values for name, values in random_weights().items()}
    folder = write_folder(tmp_path / "model", weights, model_type="cholla")
    names = {"language_model.lm_head": None}
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert "output.weight" not in gguf_contents(converted(folder, arch=stranger(names=names)))[1]


@pytest.mark.parametrize("layers", ["nested", "flat"])
def test_a_rope_for_each_type_of_layer_is_never_dropped(tmp_path, layers):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    spellings = {
        "nested": {
            "rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": 50.0}}
        },
        "flat": {"rope_scaling": full, "rope_local_base_freq": 50.0},
    }
    folder = write_folder(tmp_path / "model", model_type="cholla", **spellings[layers])
    metadata, _ = gguf_contents(converted(folder, arch=stranger(rope_types=["per-layer"])))
    keys = ("freq_base", "freq_base_swa", "scaling.factor")
    assert [metadata[f"cholla.rope.{key}"] for key in keys] == [1e6, 50, 8]


def test_a_transform_must_keep_the_shape(tmp_path):
    folder = write_folder(tmp_path / "model", model_type="cholla")
    with pytest.raises(PluginError, match=r"transform of output\.weight returned the shape"):
        converted(folder, arch=stranger(transforms={"output.weight": np.transpose}))
