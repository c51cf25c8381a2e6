import subprocess
import sys

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

import nopal
from nopal.testing import Conformance, tiny_model

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


class TestArcee(Conformance):
    arch = "arcee"
    end_tokens = ("<|im_end|>",)

    def model(self):
        model = tiny_model(
            "arcee",
            control_tokens=("<|im_start|>", "<|im_end|>"),
            metadata={"tokenizer.chat_template": TEMPLATE},
        )
        model.tensors = {name: t for name, t in model.tensors.items() if "ffn_gate" not in name}
        return model


def test_a_converted_model_gives_the_logits_of_transformers(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        "arcee",
        vocab_size=260,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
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
