"""Tiny transformers models of each family, and their GGUFs as llama.cpp's converter lays them out.

Nopal's own converter plays no part. The tensors' names come from the `gguf` package's table.
"""

import functools
import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest

from nopal.testing import TinyModel, tiny_model

VOCAB, WINDOW = 512, 8
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 0,
}


@dataclass(frozen=True)
class Case:
    model_type: str
    architecture: str
    config: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)  # without the architecture's prefix; None removes one


def rope(base, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **more}}


def heads(size):
    return {"attention.key_length": size, "attention.value_length": size}


def yarn(factor, trained):
    scaling = {"type": "yarn", "factor": factor, "original_context_length": trained}
    return {f"rope.scaling.{key}": value for key, value in scaling.items()}


BASE = {"rope.freq_base": 500.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERT_KEYS = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 32}
WINDOW_KEY = {"attention.sliding_window": WINDOW}
QWEN35 = rope(500.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2]) | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN35_KEYS = {
    **BASE,
    **heads(32),
    "rope.dimension_count": 16,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 96,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 3.0,
}
GEMMA4_KEYS = {
    **heads(32),
    **WINDOW_KEY,
    "attention.key_length_swa": 16,
    "attention.sliding_window_pattern": [True, False] * 2,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
    "final_logit_softcapping": 3.0,
}
LFM2 = rope(500.0) | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
LFM2_KEYS = BASE | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3}
ENCODER_KEYS = {
    "attention.head_count_kv": None,
    "attention.layer_norm_rms_epsilon": None,
    "attention.layer_norm_epsilon": 1e-12,
    "attention.causal": False,
    "pooling_type": 1,
}
NOMIC = {
    **{f"{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    "o_proj": "attn_output",
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
}
CASES = {
    "qwen2": Case("qwen2", "qwen2", rope(500.0), BASE),
    "qwen3": Case("qwen3", "qwen3", rope(500.0) | {"head_dim": 32}, BASE | heads(32)),
    "qwen3moe": Case(
        "qwen3_moe",
        "qwen3moe",
        rope(500.0) | EXPERTS | {"norm_topk_prob": True},
        BASE | EXPERT_KEYS,
    ),
    "qwen3moe-unnormalized": Case(
        "qwen3_moe",
        "qwen3moe",
        rope(500.0) | EXPERTS | {"norm_topk_prob": False},
        BASE | EXPERT_KEYS | {"expert_weights_norm": False},
    ),
    "qwen35": Case(
        "qwen3_5_text",
        "qwen35",
        QWEN35,
        QWEN35_KEYS | {"attention.recurrent_layers": [True, False]},
    ),
    "qwen35moe": Case(
        "qwen3_5_moe_text",
        "qwen35moe",
        QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64},
        QWEN35_KEYS | EXPERT_KEYS | {"full_attention_interval": 2, "feed_forward_length": None},
    ),
    "gemma2": Case(
        "gemma2",
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        heads(32) | WINDOW_KEY | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": Case(
        "gemma3_text",
        "gemma3",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
        heads(32) | WINDOW_KEY | {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0},
    ),
    "gemma4": Case(
        "gemma4_text",
        "gemma4",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        GEMMA4_KEYS
        | {
            "embedding_length_per_layer_input": 32,
            "attention.shared_kv_layers": 2,
            "feed_forward_length": [96, 96, 192, 192],
        },
    ),
    "gemma4-experts": Case(
        "gemma4_text",
        "gemma4",
        GEMMA4
        | EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        GEMMA4_KEYS
        | EXPERT_KEYS
        | {"embedding_length_per_layer_input": 0, "attention.head_count_kv": [2, 1, 2, 1]},
    ),
    "lfm2": Case("lfm2", "lfm2", LFM2 | {"conv_bias": True}, LFM2_KEYS),
    "lfm2moe": Case(
        "lfm2_moe",
        "lfm2moe",
        LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
        LFM2_KEYS | EXPERT_KEYS | {"leading_dense_block_count": 1, "expert_weights_scale": 1.5},
    ),
    "gpt-oss": Case(  # as older files are, with no word on truncating YaRN's range
        "gpt_oss",
        "gpt-oss",
        rope(500.0, "yarn", factor=8.0, original_max_position_embeddings=32, truncate=False)
        | {"head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"sliding_window": WINDOW},
        BASE | heads(32) | WINDOW_KEY | EXPERT_KEYS | yarn(8.0, 32),
    ),
    "mixtral": Case("mixtral", "llama", rope(500.0) | {"num_local_experts": 6}, BASE | EXPERT_KEYS),
    "mistral3": Case(
        "ministral3",
        "mistral3",
        rope(
            500.0,
            "yarn",
            factor=16.0,
            original_max_position_embeddings=16,
            mscale=1.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.3,
        )
        | {"head_dim": 32},
        {**BASE, **heads(32), **yarn(16.0, 16)}
        | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.3},
    ),
    "bert": Case("bert", "bert", {}, ENCODER_KEYS),
    "nomic-bert": Case(
        "nomic_bert", "nomic-bert", rope(500.0) | {"num_key_value_heads": 4}, BASE | ENCODER_KEYS
    ),
}


@functools.cache
def original(name):
    """The transformers model, with weights so large that each one matters."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    case = CASES[name]
    config = transformers.AutoConfig.for_model(case.model_type, **(SIZES | case.config))
    kind = transformers.AutoModel if "bert" in name else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    random = np.random.default_rng(0)
    for key, weight in model.state_dict().items():
        if weight.ndim > 1:
            spread = 0.5 if key.endswith("conv1d.weight") or ".conv.conv." in key else 0.125
            spread = 0.6 if name == "gpt-oss" and key.endswith("gate_up_proj") else spread  # clamps
            spread = 0.02 if name == "gpt-oss" and key.endswith("down_proj") else spread
            values = random.normal(0, spread, weight.shape)
        else:
            near_one = not key.endswith("bias") and not _adds_one(case, key)
            values = random.normal(float(near_one), 0.2, weight.shape)
            values *= 0.5 if name.startswith("gemma4") and re.search("[qk]_norm", key) else 1
        weight.copy_(torch.tensor(values))
    return model


def outputs(name, ids):
    """transformers' logits, or an encoder's hidden states."""
    import torch

    result = original(name)(torch.tensor([ids]))
    return (result.last_hidden_state if "bert" in name else result.logits)[0].numpy()


def gguf_of(name) -> TinyModel:
    case, model = CASES[name], original(name)
    layers = model.config.num_hidden_layers
    metadata = tiny_model(case.architecture, layers=layers).metadata
    metadata |= {f"{{arch}}.{key}": value for key, value in case.keys.items()}
    arch = next(a for a, spelt in gguf.MODEL_ARCH_NAMES.items() if spelt == case.architecture)
    table, tensors = gguf.TensorNameMap(arch, layers), {}
    for key, weight in model.state_dict().items():
        if key.startswith("pooler.") or (
            key == "lm_head.weight" and model.config.tie_word_embeddings
        ):
            continue
        for source, values in _laid_out(case, model.config, key, weight.numpy()):
            target = source if source.startswith("blk.") else None
            target = target or table.get_name(source, (".weight", ".bias"))
            assert target, f"the gguf package has no name for {source}"
            tensors[target] = values
    if case.architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.array([1.0] * 4 + [1e30] * 12)
    file = TinyModel({key: value for key, value in metadata.items() if value is not None}, tensors)
    if case.architecture == "nomic-bert":
        file.fuse(*(f"blk.{{layer}}.attn_{role}.weight" for role in ("qkv", "q", "k", "v")))
    return file


def _adds_one(case, key):
    folded = case.architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
    return folded and key.endswith("norm.weight") and "linear_attn" not in key


def _laid_out(case, config, key, values):
    """What the converter makes of one tensor: pairs of a name, its or transformers', and values."""
    arch = case.architecture
    block = f"blk.{found[1]}." if (found := re.search(r"\.(\d+)\.", f".{key}")) else ""
    values = values + 1 if _adds_one(case, key) else values
    if "conv" in key and values.ndim == 3:
        values = values[:, 0]
    if arch in ("llama", "mistral3") and re.search("[qk]_proj", key):
        size = config.head_dim or config.hidden_size // config.num_attention_heads
        values = values.reshape(-1, 2, size // 2, 64).swapaxes(1, 2).reshape(values.shape)
    if "linear_attn" in key:
        values = _tiled(config, key, values)
    if found := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", key):
        ending = "_exps.bias" if found[2] else "_exps.weight"
        values = values.swapaxes(1, 2) if arch == "gpt-oss" and not found[2] else values
        if found[1] == "down" or arch in ("gemma4", "qwen35moe"):
            return [(f"{block}ffn_{found[1]}{ending}", values)]
        parts = (values[:, ::2], values[:, 1::2]) if arch == "gpt-oss" else np.split(values, 2, 1)
        return zip((f"{block}ffn_gate{ending}", f"{block}ffn_up{ending}"), parts, strict=True)
    own = {
        "router.scale": "ffn_gate_inp.scale",
        "per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "expert_bias": "exp_probs_b.bias",
        "dt_bias": "ssm_dt.bias",
        "sinks": "attn_sinks.weight",
    }
    if arch == "nomic-bert":  # transformers has renamed its modules since the table was made
        own = {
            f"{k}.{part}": f"{v}.{part}" for k, v in NOMIC.items() for part in ("weight", "bias")
        }
    for ending, target in own.items():
        if key.endswith(ending):
            return [(block + target, values)]
    if key.endswith("A_log"):
        return [(f"{block}ssm_a", -np.exp(values))]
    return [(key, values[0] if key.endswith("shared_expert_gate.weight") else values)]


def _tiled(config, key, values):
    """Value heads that share a key head are neighbours in transformers, and are not in a GGUF."""
    key_heads, count = config.linear_num_key_heads, config.linear_num_value_heads
    order = np.arange(count).reshape(key_heads, -1).T.ravel()
    if key.endswith("norm.weight"):
        return values
    if len(values) == count:
        return values[order]
    size = config.linear_value_head_dim
    order = (order[:, None] * size + np.arange(size)).ravel()
    if "out_proj" in key:
        return values[:, order]
    start = len(values) - len(order)
    return values[np.concatenate([np.arange(start), start + order])]
