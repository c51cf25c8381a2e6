"""Tiny random models that transformers saves, converted and compared with the originals."""

import json
import subprocess
import sys

import numpy as np
import pytest

import nopal

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT = "In 2025 they'd PAID 12345 pesos...\n\n  for cafe\u0301 (仙人掌)!\r\n\tIT'S   fine 🌵 "


def train_tokenizer():
    """Its merges cross every boundary, so text that is split differently gets other ids."""
    from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

    trainer = ByteLevelBPETokenizer()
    trainer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [TEXT[at : at + 2] for at in range(len(TEXT))]
    trainer.train_from_iterator(pieces, 400, 1, False, ["<|endoftext|>"])
    model = json.loads(trainer.to_str())["model"]
    return transformers.Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"])))


@pytest.fixture(scope="module", params=["qwen2", "qwen3"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = transformers.AutoConfig.for_model(
        request.param,
        vocab_size=400,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32 if request.param == "qwen3" else 16,
        tie_word_embeddings=request.param == "qwen3",
    )
    torch.manual_seed(0)
    original, tokenizer = transformers.AutoModelForCausalLM.from_config(config), train_tokenizer()
    for name, weight in original.named_parameters():  # biases and norms start out as no-ops
        torch.nn.init.normal_(weight, float("norm" in name), 0.15)
    original.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    command = ["convert", folder, folder / "model.gguf", "--type", "F16"]
    subprocess.run([sys.executable, "-m", "nopal", *command], check=True)
    with nopal.load(folder / "model.gguf") as model:
        yield model, original, tokenizer


def test_logits(pair):
    model, original, _ = pair
    ids = np.random.default_rng(0).integers(400, size=40).tolist()
    wanted = original(torch.tensor([ids])).logits[0].detach().numpy()
    found = model.session().eval(ids, all_logits=True)
    assert (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max() < 0.01


def test_tokens(pair):
    model, _, tokenizer = pair
    assert model.tokenizer.encode(TEXT) == tokenizer.encode(TEXT)
