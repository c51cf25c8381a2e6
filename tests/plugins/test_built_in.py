"""The plugins that ship with Nopal pass the suite that is offered to other authors."""

import numpy as np

from nopal.testing import Conformance, tiny_model


class TestLlama2(Conformance):
    arch = "llama"
    prompt = "<s> [INST] <<SYS>>\nZero\n<</SYS>>\n\nOne [/INST] Two </s><s> [INST] Three [/INST]"
    end_tokens = ("</s>",)

    def model(self):
        model = tiny_model("llama")
        for name, rows in {"q": 64, "k": 32, "v": 32, "output": 64}.items():
            model.add(f"blk.{{layer}}.attn_{name}.bias", rows)
        return model


class TestLlama3(Conformance):
    arch = "llama"
    end_tokens = ("<|eot_id|>", "<|eom_id|>")

    def model(self):
        markers = ["begin_of_text", "start_header_id", "end_header_id", "eot_id", "eom_id"]
        model = tiny_model(
            "llama",
            tied=True,
            control_tokens=[f"<|{name}|>" for name in (*markers, "python_tag")],
            metadata={"tokenizer.ggml.bos_token_id": 3},
        )
        model.tensors["rope_freqs.weight"] = np.linspace(1, 8, 8)
        return model


class TestMistral(Conformance):
    arch = "mistral"
    prompt = "<s>[INST] One[/INST] Two</s>[INST] Zero\n\nThree[/INST]"
    end_tokens = ("</s>",)

    def model(self):
        window = {"{arch}.attention.sliding_window": 40}
        markers = ["[INST]", "[/INST]"]
        return tiny_model("llama", head_size=24, control_tokens=markers, metadata=window)


class TestPhi3(Conformance):
    arch = "phi3"
    prompt = (
        "<s><|system|> Zero<|end|><|user|> One<|end|><|assistant|> Two<|end|>"
        "<|user|> Three<|end|><|assistant|>"
    )
    end_tokens = ("<|end|>", "<|assistant|>")

    def model(self):
        model = tiny_model(
            "phi3",
            control_tokens=["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
            metadata={
                "{arch}.attention.sliding_window": 20,
                "{arch}.rope.dimension_count": 12,
                "{arch}.rope.scaling.original_context_length": 32,
            },
        )
        layer = "blk.{layer}."
        model.fuse(f"{layer}attn_qkv.weight", *(f"{layer}attn_{part}.weight" for part in "qkv"))
        model.fuse(f"{layer}ffn_up.weight", f"{layer}ffn_gate.weight", f"{layer}ffn_up.weight")
        model.tensors["rope_factors_short.weight"] = np.linspace(1, 2, 6)
        model.tensors["rope_factors_long.weight"] = np.linspace(1.5, 20, 6)
        return model
