"""Converting Hugging Face checkpoints of LFM2, with or without experts."""

from typing import Any

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names

ROLES = {"w1": "gate", "w3": "up", "w2": "down"}
NAMES = {
    "model.embedding_norm": "token_embd_norm",
    **layer_names(
        {
            "operator_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            "self_attn.out_proj": "attn_output",
            "self_attn.q_layernorm": "attn_q_norm",
            "self_attn.k_layernorm": "attn_k_norm",
            "conv.in_proj": "shortconv.in_proj",
            "conv.conv.weight": Part("shortconv.conv.weight", flattened=True),
            "conv.conv.bias": "shortconv.conv.bias",
            "conv.out_proj": "shortconv.out_proj",
            "feed_forward.gate": "ffn_gate_inp",
            "feed_forward.expert_bias": "exp_probs_b.bias",
            "feed_forward.experts.down_proj": "ffn_down_exps.weight",
            **{f"feed_forward.{w}": f"ffn_{role}" for w, role in ROLES.items()},
            **{f"feed_forward.experts.{{expert}}.{w}": f"ffn_{r}_exps" for w, r in ROLES.items()},
        }
    ),
}
SIGMOID = 2  # GGUF's number for a way of scoring experts


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in ("lfm2", "lfm2_moe"):
        return None
    checkpoint = checkpoint.with_defaults(
        rope_theta=1e6,
        max_position_embeddings=128000,
        num_key_value_heads=8,
        intermediate_size=checkpoint.get("block_ff_dim", int, None),
    )
    heads, names = checkpoint.get("num_key_value_heads", int), dict(NAMES)
    keys: dict[str, Any] = {
        "attention.head_count_kv": [heads if full else 0 for full in _attends(checkpoint)],
        "attention.layer_norm_rms_epsilon": checkpoint.get("norm_eps", float, 1e-5),
        "shortconv.l_cache": checkpoint.get("conv_L_cache", int, 3),
    }
    if checkpoint.model_type == "lfm2":
        keys["feed_forward_length"] = _feed_forward_length(checkpoint)
    else:
        size = checkpoint.get("moe_intermediate_size", int)
        halves = [Part("ffn_gate_exps.weight", rows=slice(size))]
        halves += [Part("ffn_up_exps.weight", rows=slice(size, None))]
        names |= layer_names({"feed_forward.experts.gate_up_proj": halves})
        keys |= {
            "expert_count": checkpoint.get("num_experts", int),
            "expert_used_count": checkpoint.get("num_experts_per_tok", int),
            "expert_feed_forward_length": size,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": checkpoint.get("norm_topk_prob", bool, True),
            "expert_weights_scale": checkpoint.get("routed_scaling_factor", float, 1.0),
            "leading_dense_block_count": checkpoint.get("num_dense_layers", int, 2),
        }
    return Conversion(
        checkpoint.model_type.replace("_", ""),
        names=names,
        metadata={f"{{arch}}.{key}": value for key, value in keys.items()},
        pre_tokenizer="lfm2",
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES)


def _attends(checkpoint: Checkpoint) -> list[bool]:
    if kinds := checkpoint.get("layer_types", list, None):
        return [kind == "full_attention" for kind in kinds]
    layers = range(checkpoint.layers)
    return [index in checkpoint.get("full_attn_idxs", list, layers) for index in layers]


def _feed_forward_length(checkpoint: Checkpoint) -> int:
    size = checkpoint.get("block_ff_dim", int, checkpoint.get("intermediate_size", int))
    if not checkpoint.get("block_auto_adjust_ff_dim", bool, True):
        return size
    size, key = 2 * size // 3, "block_ffn_dim_multiplier"
    if (multiplier := checkpoint.with_defaults(**{key: 1.0}).get(key, float, None)) is None:
        return size
    unit = max(checkpoint.get("block_multiple_of", int, 256), 1)
    return -(-int(multiplier * size) // unit) * unit
