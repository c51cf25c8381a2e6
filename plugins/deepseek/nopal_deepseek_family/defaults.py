"""What transformers assumes for the keys that a config lacks, by model_type."""

from typing import Any

SECOND = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.0,
}
THIRD = SECOND | {
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
GLM = THIRD | {
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v2": SECOND,
    "deepseek_v3": THIRD,
    "kimi_k2": THIRD,
    "glm4_moe_lite": GLM,
}
