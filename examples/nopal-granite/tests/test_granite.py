import subprocess
import sys

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

import nopal
from nopal.testing import Conformance, tiny_model

MARKERS = ("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>")
METADATA = {
    "{arch}.embedding_scale": 12.0,
    "{arch}.attention.scale": 0.125,
    "{arch}.residual_scale": 0.25,
    "{arch}.logit_scale": 8.0,
    "tokenizer.ggml.eos_token_id": 3,
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.add_space_prefix": False,
}


class TestGranite(Conformance):
    arch = "granite"
    end_tokens = MARKERS[:1]
    prompt = (
        "<|start_of_role|>system<|end_of_role|>Zero<|end_of_text|>\n"
        "<|start_of_role|>user<|end_of_role|>One<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>Two<|end_of_text|>\n"
        "<|start_of_role|>user<|end_of_role|>Three<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )

    def model(self):
        return tiny_model("granite", control_tokens=MARKERS, metadata=METADATA)


class TestGraniteWithExperts(TestGranite):
    def model(self):
        return tiny_model("granitemoe", experts=4, control_tokens=MARKERS, metadata=METADATA)


@pytest.mark.parametrize("model_type", ["granite", "granitemoe"])
def test_a_converted_model_gives_the_logits_of_transformers(model_type, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=260,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        embedding_multiplier=3.0,
        attention_multiplier=0.125,
        residual_multiplier=0.25,
        logits_scaling=8.0,
    )
    torch.manual_seed(0)
    original = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in original.named_parameters():  # norms start out as no-ops
        torch.nn.init.normal_(weight, float("norm" in name), 0.15)
    original.save_pretrained(tmp_path)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a cactus"], 260, 1, False, ["<|end_of_text|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    command = ["convert", tmp_path, tmp_path / "model.gguf", "--type", "F16"]
    subprocess.run([sys.executable, "-m", "nopal", *command], check=True)
    ids = np.random.default_rng(0).integers(260, size=24).tolist()
    wanted = original(torch.tensor([ids])).logits[0].detach().numpy()
    with nopal.load(tmp_path / "model.gguf") as model:
        found = model.session().eval(ids, all_logits=True)
    assert (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max() < 0.01
