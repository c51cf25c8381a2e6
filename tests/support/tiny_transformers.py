"""Tiny random models of the bundled families, built and saved by transformers."""

import copy

import numpy as np
import pytest

from hf_folders import write_tokenizer

IDS = np.random.default_rng(0).integers(3, 340, 40).tolist()
SIZES = {
    "vocab_size": 352,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
S, F, L = "sliding_attention", "full_attention", "linear_attention"
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID = {
    "head_dim": 32,
    "layer_types": [L, F],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 500.0, "mrope_section": [2, 1, 1]},
}
GEMMA = {"head_dim": 32, "sliding_window": 7}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": [S, F, S, F],
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 352,
    "final_logit_softcapping": 5.0,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", F, "conv"]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 96,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
    "num_local_experts": 5,
}
MAMBA = GRANITE | {
    "layer_types": [L, F],
    "shared_intermediate_size": 32,
    "mamba_n_heads": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 24,
}
QWEN4 = (
    HYBRID
    | EXPERTS
    | {
        "shared_expert_intermediate_size": 64,
        "output_gate_type": "sigmoid",
        "hc_count": 3,
        "hc_lowrank": 32,
        "indexer_n_heads": 12,  # so many that no two blocks tie at zero
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
        "rope_parameters": HYBRID["rope_parameters"] | {"partial_rotary_factor": 0.25},
    }
)

# By a name that starts with the model_type.
DECODERS = {
    "llama": {},
    "phi3": {},
    "qwen2": {"rope_theta": 300.0},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN | {"rope_theta": 300.0}},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe raw weights": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_next": HYBRID
    | EXPERTS
    | {"shared_expert_intermediate_size": 64, "rope_parameters": {"rope_theta": 500.0}},
    "qwen4_exp_text": QWEN4
    | {
        "ple_layer_ids": [1],
        "ngram_size": 4,
        "heads_per_ngram": 2,
        "ple_embed_dim": 192,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 3,
        "eos_token_id": [IDS[9], 1],
    },
    "qwen4_exp_text without n-grams": QWEN4
    | {"indexer_compress_ratio": 2, "norm_topk_prob": False},
    "lfm3": {"num_hidden_layers": 5, "head_dim": 32, "sliding_window": 7},
    "lfm3 plain": LFM2 | {"head_dim": 16, "use_sandwich_norm": False, "use_attention_gate": False},
    "granitemoe": GRANITE,
    "granitemoeshared": GRANITE | {"shared_intermediate_size": 32},
    "granitemoehybrid": MAMBA,
    "granitemoehybrid dense": MAMBA
    | {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 1,
    },
    "deepseek_v2": LATENT
    | {
        "q_lora_rank": None,
        "rope_parameters": YARN | {"rope_theta": 300.0, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v2 unusual": LATENT
    | {
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        "rope_parameters": YARN | {"rope_theta": 300.0},
    },
    "deepseek_v3": LATENT | {"n_group": 4, "topk_group": 2},
    "glm4_moe_lite": LATENT,
    "gemma2": GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 3.0},
    "gemma2 unusual": GEMMA | {"layer_types": [F, S], "final_logit_softcapping": None},
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 6,
        "query_pre_attn_scalar": 32,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3_text unusual": GEMMA
    | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 9, "rope_local_base_freq": 20.0},
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text experts": GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "mixtral": {"num_local_experts": 4},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": YARN
        | {"rope_theta": 300.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "lfm2": LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3},
    "lfm2 unusual": LFM2 | {"block_auto_adjust_ff_dim": False, "conv_bias": True},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1},
    "lfm2_moe unusual": LFM2 | EXPERTS | {"norm_topk_prob": False, "routed_scaling_factor": 2.5},
    "gpt_oss": GEMMA
    | {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"rope_theta": 300.0, "truncate": False},
    },
}


def build(name, settings=None, head="AutoModelForCausalLM"):
    """A model whose weights half precision holds exactly."""
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    settings = copy.deepcopy(SIZES | (DECODERS[name] if settings is None else settings))
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    model = getattr(transformers, head).from_config(config, attn_implementation="eager")
    return randomized(model.eval())


def randomized(model):
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for key, values in model.state_dict().items():
            if values.is_floating_point():
                centre = values.mean() if values.ndim == 1 and "A_log" not in key else 0
                values.copy_((torch.randn_like(values) / 8 + centre).half())
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return folder


def outputs(model):
    """The logits, or an encoder's hidden states."""
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([IDS]))[0][0].numpy()


def error(found, expected):
    """That of the worst position."""
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
