"""Each bundled family computes what transformers does, from files laid out as llama.cpp's are."""

import numpy as np
import pytest

import nopal
from commands import parsed
from families import CASES, VOCAB, gguf_of, original, outputs
from nopal.files import ModelFile
from nopal.graph import values
from nopal.graph.interpreter import interpret
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from nopal.testing import tiny_model
from nopal.tools.debug.compare import compare
from nopal.tools.debug.distance import distance

IDS = np.random.default_rng(1).integers(VOCAB, size=40).tolist()
TOLERANCES = {"numpy": 1e-4, "native": 0.02}  # the executor's keys and values are in half precision


def network_of(path):
    file = ModelFile(path)
    return build_network(file, hooks_for(file))


def run(model, folder, engine="numpy"):
    path = model.write(folder / "model.gguf", "F32")
    if engine == "numpy":
        return interpret([network_of(path).logits], IDS)[0]
    with nopal.load(path, threads=2) as loaded:
        if network_of(path).encoder:
            return loaded.activations(IDS)[None, "logits"]
        together, session = loaded.session().eval(IDS, all_logits=True), loaded.session()
        np.testing.assert_array_equal(session.eval(IDS[:7]), together[6])
        np.testing.assert_array_equal([session.eval([token]) for token in IDS[7:]], together[7:])
        return together


@pytest.mark.parametrize("engine", ["numpy", "native"])
@pytest.mark.parametrize("name", CASES)
def test_the_outputs_are_those_of_transformers(name, engine, tmp_path):
    assert distance(run(gguf_of(name), tmp_path, engine), outputs(name, IDS)) < TOLERANCES[engine]


@pytest.mark.parametrize("name", CASES)
def test_check_passes_a_quantized_file(name, tmp_path):
    original(name).save_pretrained(tmp_path / "folder")
    with ModelFile(gguf_of(name).write(tmp_path / "model.gguf", "Q8_0")) as file:
        result = compare(file, tmp_path / "folder", tokens=40)
    assert (result.first, result.strangers) == (None, [])
    assert {(0, "attention"), (1, "block"), (None, "logits")} <= set(result.errors)


@pytest.mark.parametrize(
    ("name", "tensor", "stage"),
    [
        ("qwen35", "blk.0.ssm_a", (0, "attention")),
        ("lfm2moe", "blk.1.exp_probs_b.bias", (1, "feed_forward")),
        ("gpt-oss", "blk.1.attn_sinks.weight", (1, "attend")),
        ("gemma4", "blk.3.attn_q_norm.weight", (3, "q_rope")),
        ("bert", "blk.1.layer_output_norm.bias", (1, "block")),
    ],
)
def test_check_finds_a_fault_in_each_kind_of_layer(name, tensor, stage, tmp_path):
    original(name).save_pretrained(tmp_path / "folder")
    model = gguf_of(name)
    model.tensors[tensor] = model.tensors[tensor][::-1]
    with ModelFile(model.write(tmp_path / "model.gguf")) as file:
        assert compare(file, tmp_path / "folder", tokens=40).first == stage


def test_both_spellings_of_qwen35_agree_and_extra_layers_do_not_run(tmp_path):
    model = gguf_of("qwen35")
    for fused, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        rows = [model.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        model.tensors[f"blk.0.{fused}.weight"] = np.concatenate(rows)
    model.metadata |= {"{arch}.block_count": 3, "{arch}.nextn_predict_layers": 1}
    model.add("blk.2.nextn.eh_proj.weight", 64, 128)
    model.add("blk.2.attn_norm.weight", 64)
    assert distance(run(model, tmp_path), outputs("qwen35", IDS)) < TOLERANCES["numpy"]


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_a_llama_may_fuse_its_qkv(engine, tmp_path):
    model = tiny_model("llama")
    for role, rows in {"q": 64, "k": 32, "v": 32}.items():
        model.add(f"blk.{{layer}}.attn_{role}.bias", rows)
    apart = run(model, tmp_path, engine)
    for part in ("weight", "bias"):
        model.fuse(*(f"blk.{{layer}}.attn_{role}.{part}" for role in ("qkv", "q", "k", "v")))
    np.testing.assert_array_equal(run(model, tmp_path, engine), apart)


def gemma(architecture, layers):
    model = tiny_model(architecture, layers=layers, head_size=32)
    for name in ("post_attention_norm", "post_ffw_norm"):
        model.add(f"blk.{{layer}}.{name}.weight", 64)
    for role in "qk" if architecture != "gemma2" else "":
        model.add(f"blk.{{layer}}.attn_{role}_norm.weight", 32)
    return model


@pytest.mark.parametrize(
    ("architecture", "layers", "size"), [("gemma2", 46, 16), ("gemma3", 62, 16), ("gemma3", 46, 32)]
)
def test_only_the_27b_gemmas_scale_scores_by_another_size(architecture, layers, size, tmp_path):
    graph = values.ordered([network_of(gemma(architecture, layers).write(tmp_path / "m")).logits])
    assert {op.scale for op in graph if isinstance(op, values.Attend)} == {size**-0.5}


@pytest.mark.parametrize(("period", "windows"), [(0, [0, 0]), (2, [9, 0]), (2**63 - 1, [9, 9])])
def test_a_window_pattern_may_be_a_period(period, windows, tmp_path):
    model = gemma("gemma3", 2)
    model.metadata["{arch}.attention.sliding_window"] = 9
    model.metadata["{arch}.attention.sliding_window_pattern"] = period
    assert network_of(model.write(tmp_path / "model.gguf")).config.per_layer["window"] == windows


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.shared_kv_layers", 2, "leaves layer 0 no cache"),
        ("attention.sliding_window_pattern", [True], "window has 1 values for 2 layers"),
        ("feed_forward_length", [96], "ffn has 1 values for 2 layers"),
        ("feed_forward_length", [96, 0], "layer 1: feed_forward_length must be from 1"),
        ("attention.head_count_kv", [2, 3], "4 heads cannot share 3 KV heads"),
        ("attention.head_count_kv", [0.5, 2.0], "head_count_kv should be int"),
        ("final_logit_softcapping", -1.0, "cap of the logits must be at least 0"),
    ],
)
def test_a_bad_key_is_named(key, value, message, tmp_path):
    model = gemma("gemma4", 2)
    model.metadata[f"{{arch}}.{key}"] = value
    with pytest.raises(nopal.ModelError, match=message):
        network_of(model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("used", "tensor", "shape", "message"),
    [
        (0, "gate_inp", (4, 64), "experts used must be from 1 to 4, not 0"),
        (5, "gate_inp", (4, 64), "experts used must be from 1 to 4, not 5"),
        (2, "gate_inp", (5, 64), r"among 5 .*ffn_gate_exps\.weight stacks 4"),
        (2, "up_exps", (4, 64, 64), "differ in width"),
        (2, "down_exps", (4, 64, 192), "192 columns, but each expert's gate has 96"),
        (2, "down_exps", (64, 96), r"ffn_down_exps\.weight has shape \(64, 96\)"),
    ],
)
def test_experts_that_do_not_fit_are_refused(used, tensor, shape, message, tmp_path):
    model = tiny_model("llama", experts=4, experts_used=used)
    model.add(f"blk.{{layer}}.ffn_{tensor}.weight", *shape)
    with pytest.raises(nopal.ModelError, match=message):
        network_of(model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("kind", "pooling"), [(0, None), (1, "mean"), (2, "cls"), (3, "last")])
def test_the_network_has_the_files_pooling(kind, pooling, tmp_path):
    model = tiny_model("qwen2", metadata={"{arch}.pooling_type": kind})
    assert network_of(model.write(tmp_path / "model.gguf")).pooling == pooling


def test_no_alias_is_claimed_twice_and_each_names_a_repo():
    plugins = [p for p in parsed("list-archs")["architectures"] if p["package"] == "nopal"]
    names = [name for plugin in plugins for name in plugin["aliases"]]
    assert len(names) == len({name.lower() for name in names})
    assert {"llama3.2:3b", "qwen3:4b", "gemma3", "gpt-oss:20b", "all-minilm"} <= set(names)
    assert all(repo.count("/") == 1 for plugin in plugins for repo in plugin["aliases"].values())
