import subprocess
import sys

import numpy as np
import pytest

import nopal
from nopal.testing import Conformance, tiny_model

IDS = list(range(100, 140))
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def tiny():
    keys = {
        "{arch}.attention.layer_norm_epsilon": 1e-5,
        "{arch}.attention.clamp_kqv": 1.0,
        "tokenizer.chat_template": TEMPLATE,
    }
    model = tiny_model("olmo", metadata=keys)
    model.tensors = {name: values for name, values in model.tensors.items() if "norm" not in name}
    return model


def logits(path):
    with nopal.load(path) as model:
        return model.session().eval(IDS, all_logits=True)


def error(found, wanted):
    return (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


@pytest.mark.filterwarnings("error:OLMo's ops")
class TestOlmo(Conformance):
    arch = "olmo"

    def model(self):
        return tiny()


def test_numpy_runs_only_when_there_is_no_compiler(tmp_path, monkeypatch):
    path, calls, clip = tiny().write(tmp_path / "model.gguf", "F32"), [], np.clip
    monkeypatch.setattr(np, "clip", lambda *arguments: calls.append(1) or clip(*arguments))
    in_c = logits(path)
    assert not calls
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="will run in numpy"):
        in_numpy = logits(path)
    assert calls
    assert error(in_c, in_numpy) < 1e-3


@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_converted_model_equals_the_original(limit, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokenizers.pre_tokenizers import ByteLevel

    config = transformers.OlmoConfig(
        vocab_size=320,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        eos_token_id=0,
        initializer_range=0.15,
        clip_qkv=limit,
    )
    torch.manual_seed(0)
    original = transformers.OlmoForCausalLM(config)
    original.save_pretrained(tmp_path)
    tokens = ["<|endoftext|>", "<|padding|>", *sorted(ByteLevel.alphabet()), "Ġa", "aĠ"]
    vocab = {token: id for id, token in enumerate(tokens)}
    tokenizer = transformers.GPTNeoXTokenizer(vocab, [("a", "Ġ"), ("Ġ", "a")])
    tokenizer.save_pretrained(tmp_path)
    path, text = tmp_path / "model.gguf", "a a  cafe\u0301"
    command = [sys.executable, "-m", "nopal", "convert", tmp_path, path, "--type", "F16"]
    subprocess.run(command, check=True)
    assert error(logits(path), original(torch.tensor([IDS])).logits[0].detach().numpy()) < 0.01
    assert nopal.load_tokenizer(path).encode(text) == tokenizer.encode(text)
