"""The families with experts, recurrence or no decoder pass the conformance suite too."""

import numpy as np

from nopal.testing import Conformance, tiny_model

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def tiny(architecture, keys=(), added=(), **sizes):
    """Chat formats have tests of their own, so these files bring a plain template."""
    metadata = {f"{{arch}}.{key}": value for key, value in dict(keys).items()}
    metadata["tokenizer.chat_template"] = TEMPLATE
    model = tiny_model(architecture, metadata=metadata, **sizes)
    for name, shape in dict(added).items():
        model.add(name if name.endswith(("bias", "scale", "_a")) else f"{name}.weight", *shape)
    return model


def in_layers(layer="{layer}", **shapes):
    """`__` in a name stands for a dot."""
    return {f"blk.{layer}.{name.replace('__', '.')}": shape for name, shape in shapes.items()}


def without_attention(model, layer):
    model.remove(*(f"blk.{layer}.attn_{role}.weight" for role in ("q", "k", "v", "output")))
    return model


class TestQwenHybrid(Conformance):
    arch = "qwen"

    def model(self):
        ssm = {"state_size": 16, "group_count": 2, "time_step_rank": 4, "inner_size": 64}
        keys = {f"ssm.{key}": value for key, value in ssm.items()} | {"full_attention_interval": 2}
        added = in_layers(
            0,
            attn_qkv_gate=(192, 64),
            ssm_beta_alpha=(8, 64),
            ssm_conv1d=(128, 4),
            ssm_dt__bias=(4,),
            ssm_norm=(16,),
            ssm_out=(64, 64),
        )
        added |= in_layers(1, attn_q=(128, 64), attn_q_norm=(16,), attn_k_norm=(16,))
        added |= in_layers(
            post_attention_norm=(64,),
            ffn_gate_shexp=(32, 64),
            ffn_up_shexp=(32, 64),
            ffn_down_shexp=(64, 32),
            ffn_gate_inp_shexp=(1, 64),
        )
        model = without_attention(tiny("qwen35moe", keys, added, experts=4), 0)
        model.tensors["blk.0.ssm_a"] = -np.linspace(0.05, 1, 4)
        model.remove("blk.{layer}.ffn_norm.weight")
        return model


class TestGemma4(Conformance):
    arch = "gemma"

    def model(self):
        keys = {
            "attention.sliding_window": 20,
            "attention.sliding_window_pattern": [True, True],
            "attention.shared_kv_layers": 1,
            "embedding_length_per_layer_input": 32,
        }
        norms = ("post_attention_norm", "post_ffw_norm", "post_norm")
        added = in_layers(inp_gate=(32, 64), proj=(64, 32), **dict.fromkeys(norms, (64,)))
        added |= in_layers(attn_q_norm=(16,), attn_k_norm=(16,))
        added |= {"per_layer_token_embd": (512, 64), "per_layer_model_proj": (64, 64)}
        return tiny("gemma4", keys, added | {"per_layer_proj_norm": (32,)})


class TestLfm2(Conformance):
    arch = "lfm2"

    def model(self):
        added = in_layers(
            0, shortconv__in_proj=(192, 64), shortconv__conv=(64, 3), shortconv__out_proj=(64, 64)
        )
        added |= in_layers(1, attn_q_norm=(16,), attn_k_norm=(16,))
        added |= in_layers(exp_probs_b__bias=(4,)) | {"token_embd_norm": (64,)}
        model = tiny("lfm2moe", {"attention.head_count_kv": [0, 2]}, added, experts=4)
        model.remove("output_norm.weight")
        return without_attention(model, 0)


class TestGptOss(Conformance):
    arch = "gpt-oss"

    def model(self):
        added = in_layers(post_attention_norm=(64,), attn_sinks=(4,), ffn_up_exps__bias=(4, 96))
        model = tiny("gpt-oss", {"attention.sliding_window": 20}, added, experts=4)
        model.remove("blk.{layer}.ffn_norm.weight")
        return model


class TestMixtral(Conformance):
    arch = "mistral"

    def model(self):
        return tiny("llama", experts=4)


class TestMistral3(Conformance):
    arch = "mistral"

    def model(self):
        keys = {"attention.temperature_scale": 0.3, "rope.scaling.original_context_length": 16}
        return tiny("mistral3", keys)


class TestBert(Conformance):
    arch = "bert"

    def model(self):
        added = in_layers(attn_output_norm=(64,), layer_output_norm=(64,), ffn_up__bias=(96,))
        added |= {"token_embd_norm": (64,), "token_types": (2, 64), "position_embd": (256, 64)}
        keys = {"attention.layer_norm_epsilon": 1e-12, "pooling_type": 1}
        model = tiny("bert", keys, added, tied=True, kv_heads=4)
        model.remove(*(f"blk.{{layer}}.{n}.weight" for n in ("attn_norm", "ffn_norm", "ffn_gate")))
        model.remove("output_norm.weight")
        return model
