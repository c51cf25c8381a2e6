"""Converting Hugging Face checkpoints of Qwen2 to Qwen3.5."""

from typing import Any

import numpy as np

from nopal.plugin import ModelError, ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, Target, layer_names

ARCHITECTURES = {
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128},
    "qwen3moe": {"norm_topk_prob": False},
    "qwen35": {"head_dim": 256, "partial_rotary_factor": 0.25},
    "qwen35moe": {"head_dim": 256, "partial_rotary_factor": 0.25},
}
NAMES = layer_names(
    {
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.experts.{{expert}}.{r}_proj": f"ffn_{r}_exps" for r in ("gate", "up", "down")},
        **{f"mlp.shared_expert.{r}_proj": f"ffn_{r}_shexp" for r in ("gate", "up", "down")},
    }
)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    architecture = ARCHITECTURES.get(checkpoint.model_type.removesuffix("_text"))
    if architecture is None:
        return None
    checkpoint = checkpoint.with_defaults(rms_norm_eps=1e-6, **DEFAULTS.get(architecture, {}))
    checkpoint.require("hidden_act", "silu", "swish")
    checkpoint.require("dual_chunk_attention_config")
    names, metadata, transforms = dict(NAMES), dict[str, Any](), dict[str, Any]()
    if architecture.endswith("moe"):
        size = checkpoint.get("moe_intermediate_size", int)
        checkpoint = checkpoint.with_defaults(intermediate_size=size)
        halves = [Part("ffn_gate_exps.weight", rows=slice(size))]
        halves += [Part("ffn_up_exps.weight", rows=slice(size, None))]
        names |= layer_names({"mlp.experts.gate_up_proj": halves})
        metadata |= _experts(checkpoint, size)
    if architecture.startswith("qwen35"):
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        keys, heads, key_size, size = (checkpoint.get(f"linear_{key}", int) for key in sizes)
        names |= _hybrid_names(keys, heads, key_size, size)
        metadata |= _hybrid_metadata(checkpoint, keys, heads, key_size, size)
        norms = ("output_norm", "*.attn*_norm", "*.post_attention_norm")
        transforms = {f"{norm}.weight": lambda weight: weight + 1 for norm in norms}
        transforms["*.ssm_a"] = lambda logarithm: -np.exp(logarithm)
    else:
        _refuse_windows(checkpoint)
    return Conversion(
        architecture,
        names=names,
        metadata=metadata,
        transforms=transforms,
        ignored=["mtp.*", "model.mtp.*"],  # they predict further tokens, for a draft
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    names = dict(NAMES)
    if file.architecture.startswith("qwen35"):
        keys, heads, key_size, values = (
            file.get("{arch}.ssm." + key, int)
            for key in ("group_count", "time_step_rank", "state_size", "inner_size")
        )
        names |= _hybrid_names(keys, heads, key_size, values // max(heads, 1))
    return Conversion(file.architecture, names=names)


def _refuse_windows(checkpoint: Checkpoint) -> None:
    """No Qwen GGUF has one. Only some layers would, so a config may ask for it to no effect."""
    first = 0 if "moe" in checkpoint.model_type else checkpoint.get("max_window_layers", int, 28)
    kinds = checkpoint.get("layer_types", list, None)
    layers = checkpoint.get("num_hidden_layers", int)
    if "sliding_attention" in kinds if kinds else first < layers:
        checkpoint.require("use_sliding_window", False)


def _experts(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    count = checkpoint.get("num_local_experts", int, None) or checkpoint.get("num_experts", int)
    shared = checkpoint.get("shared_expert_intermediate_size", int, None)
    renormalized = "3_5" in checkpoint.model_type or checkpoint.get("norm_topk_prob", bool, False)
    return {
        "{arch}.expert_count": count,
        "{arch}.expert_used_count": checkpoint.get("num_experts_per_tok", int),
        "{arch}.expert_feed_forward_length": size,
        "{arch}.expert_shared_feed_forward_length": shared,
        "{arch}.expert_weights_norm": None if renormalized else False,
    }


def _hybrid_names(keys: int, heads: int, key_size: int, size: int) -> dict[str, Target]:
    """A checkpoint has the value heads of each key head together, and a GGUF has them in turns."""
    if min(keys, heads, key_size, size) < 1 or heads % keys or heads * (key_size + size) > 1 << 20:
        raise ModelError(f"{heads} value heads of {size} cannot share {keys} keys of {key_size}")

    def in_turns(each: int) -> list[int]:
        order = np.arange(heads * each).reshape(keys, -1, each).swapaxes(0, 1)
        return [int(row) for row in order.ravel()]

    before = 2 * keys * key_size
    values, ones = in_turns(size), in_turns(1)
    qkv = [*range(before), *(before + row for row in values)]
    return layer_names(
        {
            "post_attention_layernorm": "post_attention_norm",
            "linear_attn.in_proj_qkv": Part("attn_qkv", rows=qkv),
            "linear_attn.in_proj_z": Part("attn_gate", rows=values),
            "linear_attn.in_proj_b": Part("ssm_beta", rows=ones),
            "linear_attn.in_proj_a": Part("ssm_alpha", rows=ones),
            "linear_attn.conv1d": Part("ssm_conv1d", rows=qkv, flattened=True),
            "linear_attn.A_log": Part("ssm_a", rows=ones),
            "linear_attn.dt_bias": Part("ssm_dt.bias", rows=ones),
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": Part("ssm_out", columns=values),
        }
    )


def _hybrid_metadata(
    checkpoint: Checkpoint, keys: int, heads: int, key_size: int, size: int
) -> dict[str, Any]:
    kinds = checkpoint.get("layer_types", list, [])
    sections = checkpoint.get("rope.mrope_section", list, [11, 11, 10])
    return {
        "{arch}.ssm.conv_kernel": checkpoint.get("linear_conv_kernel_dim", int, 4),
        "{arch}.ssm.state_size": key_size,
        "{arch}.ssm.group_count": keys,
        "{arch}.ssm.time_step_rank": heads,
        "{arch}.ssm.inner_size": heads * size,
        "{arch}.attention.recurrent_layers": [kind == "linear_attention" for kind in kinds],
        "{arch}.full_attention_interval": checkpoint.get("full_attention_interval", int, 4),
        "{arch}.rope.dimension_sections": [*sections, 0, 0, 0][:4],  # for images; text ignores it
    }
