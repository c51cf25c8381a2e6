import pytest

import nopal
from nopal.testing import Conformance, tiny_model

MARKERS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")


def tiny(architecture, **metadata):
    spacing = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}
    markers = (*MARKERS, "<tool_call>", "</tool_call>")
    return tiny_model(
        architecture, head_size=32, control_tokens=markers, metadata=spacing | metadata
    )


class TestQwen2(Conformance):
    arch = "qwen3"
    end_tokens = MARKERS[1:]
    prompt = (
        "<|im_start|>system\nZero<|im_end|>\n<|im_start|>user\nOne<|im_end|>\n"
        "<|im_start|>assistant\nTwo<|im_end|>\n<|im_start|>user\nThree<|im_end|>\n"
        "<|im_start|>assistant\n"
    )

    def model(self):
        model = tiny("qwen2")
        for name, rows in {"q": 128, "k": 64, "v": 64}.items():
            model.add(f"blk.{{layer}}.attn_{name}.bias", rows)
        return model


class TestQwen3(TestQwen2):
    def model(self):
        model = tiny("qwen3")
        model.add("blk.{layer}.attn_q_norm.weight", 32)
        model.add("blk.{layer}.attn_k_norm.weight", 32)
        return model


def test_qwen3_needs_its_head_norms(tmp_path):
    with pytest.raises(nopal.ModelError, match=r"blk\.0\.attn_q_norm\.weight"):
        nopal.load(tiny("qwen3").write(tmp_path / "model.gguf"))


def test_tools_go_through_a_template_that_has_calls(tmp_path):
    source = (
        "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}"
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    question = [{"role": "user", "content": "?"}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    path = tiny("qwen2", **{"tokenizer.chat_template": source}).write(tmp_path / "model.gguf")
    with nopal.load(path) as model:
        wanted = model.tokenizer.encode("<tool_call>weather?", special=True)
        assert model.chat_tokens(question, tools=tools) == wanted
