"""Models that transformers saved give its logits after conversion, here and in llama.cpp."""

import json

import numpy as np
import pytest

import nopal
from hf_folders import CONFIG, gguf_contents, gguf_logits, write_json, write_tokenizer
from nopal.convert.pipeline import convert_folder

IDS = np.random.default_rng(0).integers(3, 340, 48).tolist()
TRAINED = "original_max_position_embeddings"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 64}
YARN = {"factor": 4.0, TRAINED: 32}


def factors(pairs):
    return {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }


def phi3(**config):
    return {"model_type": "phi3", "pad_token_id": 1, TRAINED: 32, **config}


# Each is written as older configs were, and saved again by transformers in its own spelling.
CONFIGS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": {"rope_scaling": {"type": "yarn", **YARN}},
    "yarn-gain": {"rope_scaling": {"type": "yarn", "attention_factor": 1.4, **YARN}},
    "yarn-mscale": {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **YARN}},
    "yarn-betas": {"rope_scaling": {"type": "yarn", "beta_fast": 2.0, "beta_slow": 0.2, **YARN}},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral-head": {"model_type": "mistral", "head_dim": 32},
    "mistral-window": {"model_type": "mistral", "sliding_window": 7},
    "phi3": phi3(),
    "phi3-window": phi3(sliding_window=7),
    "longrope": phi3(rope_scaling={"type": "longrope", **factors(8)}),
    "su": phi3(rope_scaling={"type": "su", TRAINED: 32, **factors(8)}),
    "phi3-yarn": phi3(rope_scaling={"type": "yarn", "attention_factor": 1.3, **factors(8)}),
    "phi4-mini": phi3(
        rope_scaling={"type": "longrope", **factors(6)},
        partial_rotary_factor=0.75,
        tie_word_embeddings=True,
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")

    def save(name, dtype="float16"):
        """The folder, and transformers' logits for a short and a long sequence."""
        folder = tmp_path_factory.mktemp("saved")
        write_json(folder / "config.json", CONFIG | CONFIGS[name])
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        torch.manual_seed(0)
        with torch.no_grad():
            for key, values in model.named_parameters():
                random = torch.randn_like(values) / 8 + ("norm" in key)
                values.copy_(random.to(getattr(torch, dtype)))
            logits = [model(torch.tensor([IDS[:n]])).logits[0].numpy() for n in (24, 48)]
        model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="100KB")
        write_tokenizer(folder)
        assert (folder / "model.safetensors.index.json").exists()
        return folder, logits

    return save


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers_in_either_spelling(saved, name, tmp_path):
    folder, logits = saved(name)
    assert "rope_parameters" in json.loads((folder / "config.json").read_text())
    new = convert_folder(folder, tmp_path / "new.gguf", "F16").path
    write_json(folder / "config.json", CONFIG | CONFIGS[name])
    old = convert_folder(folder, tmp_path / "old.gguf", "F16").path
    assert old.read_bytes() == new.read_bytes()
    for expected in logits:
        assert error(gguf_logits(new, IDS[: len(expected)]), expected) < 2e-3


@pytest.mark.parametrize("name", ["llama3", "biases", "mistral-window", "phi4-mini"])
def test_the_runtime_gives_transformers_logits_from_bf16(saved, name, tmp_path):
    folder, logits = saved(name, "bfloat16")
    report = convert_folder(folder, tmp_path / "out.gguf", "BF16")
    assert all(tensor.mse == 0 for tensor in report.tensors)
    with nopal.load(report.path, threads=1) as model:
        for expected in logits:
            found = model.session().eval(IDS[: len(expected)], all_logits=True)
            assert error(found, expected) < 2e-2


def llama_cpp_logits(path, ids):
    llama_cpp = pytest.importorskip("llama_cpp")
    model = llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    model.eval(ids)
    logits = np.array(model.scores[: len(ids)])
    model.close()
    return logits


# llama.cpp applies no window to these architectures, and reads no YaRN betas for llama.
@pytest.mark.parametrize("name", [n for n in CONFIGS if not n.endswith(("window", "betas"))])
def test_llama_cpp_gives_transformers_logits(saved, name, tmp_path):
    folder, (_, expected) = saved(name)
    path = convert_folder(folder, tmp_path / "out.gguf", "F16").path
    assert error(llama_cpp_logits(path, IDS), expected) < 1e-2


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0"])
def test_llama_cpp_reads_each_type_as_we_do(saved, kind, tmp_path):
    folder, _ = saved("llama")
    report = convert_folder(folder, tmp_path / "out.gguf", kind, snr_floor=21.3)
    assert kind in {tensor.type for tensor in report.tensors}
    assert error(llama_cpp_logits(report.path, IDS), gguf_logits(report.path, IDS)) < 5e-2


def test_a_mistral_config_without_the_key_has_transformers_window(saved, tmp_path):
    folder, _ = saved("mistral-head")
    window = json.loads((folder / "config.json").read_text())["sliding_window"]
    write_json(folder / "config.json", CONFIG | CONFIGS["mistral-head"])
    metadata, _ = gguf_contents(convert_folder(folder, tmp_path / "out.gguf").path)
    assert metadata["llama.attention.sliding_window"] == window == 4096
