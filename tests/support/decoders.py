"""A tiny decoder for each way in which a cache can behave."""

import numpy as np

from nopal.testing import tiny_model

KINDS = ("plain", "windowed", "long rope", "recurrent experts")
SWITCH = 100  # where the "long rope" model changes its frequencies


def _windowed(**sizes):
    """One layer with a window, and one without."""
    keys = {"attention.sliding_window": 40, "attention.sliding_window_pattern": 2}
    model = tiny_model("gemma3", metadata=_keys(keys), tied=True, **sizes)
    for name, size in (("attn_q", 16), ("attn_k", 16), ("post_attention", 64), ("post_ffw", 64)):
        model.add(f"blk.{{layer}}.{name}_norm.weight", size)
    return model


def _long_rope(**sizes):
    keys = {"rope.scaling.original_context_length": SWITCH, "attention.sliding_window": 70}
    model = tiny_model("phi3", metadata=_keys(keys), **sizes)
    model.fuse("blk.{layer}.attn_qkv.weight", *(f"blk.{{layer}}.attn_{x}.weight" for x in "qkv"))
    parts = ("blk.{layer}.ffn_gate.weight", "blk.{layer}.ffn_up.weight")
    model.fuse(parts[1], *parts)
    model.tensors["rope_factors_short.weight"] = np.linspace(1, 2, 8)
    model.tensors["rope_factors_long.weight"] = np.linspace(1, 30, 8)
    return model


def _recurrent(**sizes):
    ssm = {"state_size": 16, "group_count": 2, "time_step_rank": 4, "inner_size": 64}
    keys = {f"ssm.{key}": value for key, value in ssm.items()} | {"full_attention_interval": 2}
    model = tiny_model("qwen35moe", metadata=_keys(keys), experts=4, **sizes)
    model.remove(*(f"blk.0.attn_{role}.weight" for role in ("q", "k", "v", "output")))
    model.remove("blk.{layer}.ffn_norm.weight")
    for name, shape in {
        "0.attn_qkv_gate": (192, 64),
        "0.ssm_beta_alpha": (8, 64),
        "0.ssm_conv1d": (128, 4),
        "0.ssm_norm": (16,),
        "0.ssm_out": (64, 64),
        "1.attn_q": (128, 64),
        "1.attn_q_norm": (16,),
        "1.attn_k_norm": (16,),
        "{layer}.post_attention_norm": (64,),
        "{layer}.ffn_gate_shexp": (32, 64),
        "{layer}.ffn_up_shexp": (32, 64),
        "{layer}.ffn_down_shexp": (64, 32),
        "{layer}.ffn_gate_inp_shexp": (1, 64),
    }.items():
        model.add(f"blk.{name}.weight", *shape)
    model.add("blk.0.ssm_dt.bias", 4)
    model.tensors["blk.0.ssm_a"] = -np.linspace(0.01, 0.2, 4)
    return model


def _keys(keys):
    return {f"{{arch}}.{key}": value for key, value in keys.items()}


def decoder(kind, **sizes):
    makers = (lambda **s: tiny_model("llama", **s), _windowed, _long_rope, _recurrent)
    return dict(zip(KINDS, makers, strict=True))[kind](**{"context": 1024, **sizes})


def options(**given):
    """Options that forbid the end token, and report each token's log-probabilities."""
    return {"logit_bias": {2: -np.inf}, "logprobs": 2, "seed": 0, "max_tokens": 12, **given}


def outcome(reply):
    return reply.tokens, reply.logprobs, reply.text, reply.finish_reason


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(300, 500, count).tolist()
