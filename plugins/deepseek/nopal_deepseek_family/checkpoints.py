"""Converting Hugging Face checkpoints of DeepSeek V2 and V3, and of those built as they are."""

from typing import Any

from nopal.plugin import ModelError, ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names
from nopal_deepseek_family.defaults import DEFAULTS

ROLES = ("gate", "up", "down")
NAMES = layer_names(
    {
        **{f"self_attn.{role}_proj": f"attn_{role}" for role in ("q_a", "q_b")},
        **{f"self_attn.{role}_layernorm": f"attn_{role}_norm" for role in ("q_a", "kv_a")},
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "mlp.gate": "ffn_gate_inp",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        **{f"mlp.experts.{{expert}}.{role}_proj": f"ffn_{role}_exps" for role in ROLES},
        **{f"mlp.shared_experts.{role}_proj": f"ffn_{role}_shexp" for role in ROLES},
    }
)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in DEFAULTS:
        return None
    c = checkpoint.with_defaults(**DEFAULTS[checkpoint.model_type])
    c.require("hidden_act", "silu")
    c.require("rope_interleave", True)
    heads, rank, size = (
        c.get(k, int) for k in ("num_attention_heads", "kv_lora_rank", "moe_intermediate_size")
    )
    plain, turned, values = (c.get(f"{k}_head_dim", int) for k in ("qk_nope", "qk_rope", "v"))
    shape = heads, plain + values, rank
    expansions = [Part("attn_k_b", shape=shape, transposed=True, columns=slice(plain))]
    expansions += [Part("attn_v_b", shape=shape, rows=slice(plain, None))]
    halves = [Part("ffn_gate_exps.weight", rows=slice(size))]
    halves += [Part("ffn_up_exps.weight", rows=slice(size, None))]
    own = layer_names({"self_attn.kv_b_proj": expansions, "mlp.experts.gate_up_proj": halves})
    keys = {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": c.get("q_lora_rank", int, 0),
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": values,
        "rope.dimension_count": turned,
        "expert_feed_forward_length": size,
    }
    return Conversion(
        "deepseek2",
        names=NAMES | own,
        metadata={f"{{arch}}.{k}": v for k, v in (keys | _experts(c) | _yarn(c)).items()},
        ignored=[f"model.layers.{c.layers + extra}.*" for extra in range(4)],  # for drafts
        config=c.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES)


def _experts(c: Checkpoint) -> dict[str, Any]:
    second = c.model_type == "deepseek_v2"
    c.require("scoring_func", "softmax" if second else "sigmoid")
    c.require("topk_method", *(("greedy", "group_limited_greedy") if second else ("noaux_tc",)))
    c.require("norm_topk_prob", False, not second)
    grouped = not second or c.get("topk_method", str, "greedy") != "greedy"
    kinds = c.get("mlp_layer_types", list, None)
    return {
        "leading_dense_block_count": kinds.count("dense")
        if kinds
        else c.get("first_k_dense_replace", int),
        "expert_count": c.get("n_routed_experts", int),
        "expert_used_count": c.get("num_experts_per_tok", int),
        "expert_shared_count": c.get("n_shared_experts", int, 0),
        "expert_gating_func": 1 if second else 2,
        "expert_group_count": c.get("n_group", int, 1) if grouped else 1,
        "expert_group_used_count": c.get("topk_group", int, 1) if grouped else 1,
        "expert_weights_norm": c.get("norm_topk_prob", bool, False),
        "expert_weights_scale": c.get("routed_scaling_factor", float),
    }


def _yarn(c: Checkpoint) -> dict[str, Any]:
    strength = c.get("rope.mscale_all_dim", float, 0.0)
    if not strength or c.get("rope.type", str) == "default":
        return {}
    alike = c.get("rope.mscale", float, 0.0) == strength and c.get("rope.type", str) == "yarn"
    if not alike or c.get("rope.attention_factor", float, 1.0) != 1:
        raise ModelError(f"{c.folder}: a GGUF needs YaRN's mscale to equal its mscale_all_dim")
    return {"rope.scaling.yarn_log_multiplier": 0.1 * strength, "rope.scaling.attn_factor": None}
