"""Converting Hugging Face checkpoints of Qwen2 to Qwen3.5."""

from dataclasses import replace
from typing import Any

import numpy as np

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names
from nopal_qwen_family import hybrid_checkpoints

ARCHITECTURES = {
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vlmoe",
    "qwen3_next": "qwen3next",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128},
    "qwen3vl": {"head_dim": 128, "rope_theta": 5e5},
    "qwen3vlmoe": {"rope_theta": 5e5, "norm_topk_prob": True},
    "qwen3moe": {"norm_topk_prob": False},
    "qwen3next": {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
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
    return None if architecture is None else conversion(checkpoint, architecture)


def conversion(checkpoint: Checkpoint, architecture: str) -> Conversion:
    checkpoint = checkpoint.with_defaults(rms_norm_eps=1e-6, **DEFAULTS.get(architecture, {}))
    checkpoint.require("hidden_act", "silu", "swish")
    checkpoint.require("dual_chunk_attention_config")
    names, metadata, transforms = dict(NAMES), dict[str, Any](), dict[str, Any]()
    if architecture not in ("qwen2", "qwen3", "qwen3vl", "qwen35"):
        size = checkpoint.get("moe_intermediate_size", int)
        checkpoint = checkpoint.with_defaults(intermediate_size=size)
        halves = [Part("ffn_gate_exps.weight", rows=slice(size))]
        halves += [Part("ffn_up_exps.weight", rows=slice(size, None))]
        downs = (s for name, s in checkpoint.shapes.items() if name.endswith("experts.down_proj"))
        if any(shape[-1] != size for shape in downs):  # as in Qwen3-VL's own checkpoints
            halves = [replace(half, transposed=True) for half in halves]
            down = Part("ffn_down_exps.weight", transposed=True)
            names |= layer_names({"mlp.experts.down_proj": down})
        names |= layer_names({"mlp.experts.gate_up_proj": halves})
        metadata |= _experts(checkpoint, size)
    if "vl" in architecture:
        sections = checkpoint.get("rope.mrope_section", list, [24, 20, 20])
        deep = checkpoint.get("vision_config", dict, {}).get("deepstack_visual_indexes", ())
        metadata["{arch}.rope.dimension_sections"] = [*sections, 0, 0, 0][:4]
        metadata["{arch}.n_deepstack_layers"] = len(deep)
    elif architecture not in ("qwen2", "qwen3", "qwen3moe"):
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        keys, heads, key_size, size = (checkpoint.get(f"linear_{key}", int) for key in sizes)
        hidden = checkpoint.get("hidden_size", int)
        names |= hybrid_checkpoints.names(architecture, hidden, keys, heads, key_size, size)
        metadata |= hybrid_checkpoints.metadata(checkpoint, keys, heads, key_size, size)
        norms = ("output_norm", "*.attn*_norm", "*.post_attention_norm", "*.nextn.*norm")
        transforms = {f"{norm}.weight": lambda weight: weight + 1 for norm in norms}
        transforms["*.ssm_a"] = lambda logarithm: -np.exp(logarithm)
    else:
        _refuse_windows(checkpoint)
    if drafts := architecture.startswith("qwen35") and "mtp.fc.weight" in checkpoint.shapes:
        names |= hybrid_checkpoints.head_names(names, checkpoint.layers)
        metadata |= {"{arch}.block_count": checkpoint.layers + 1, "{arch}.nextn_predict_layers": 1}
        if listed := metadata["{arch}.attention.recurrent_layers"]:
            listed.append(False)
    return Conversion(
        architecture,
        names=names,
        metadata=metadata,
        transforms=transforms,
        ignored=["mtp.layers.[1-9]*"] if drafts else ["mtp.*", "model.mtp.*"],
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    names = dict(NAMES)
    if f"{file.architecture}.ssm.state_size" in file.metadata:
        keys, heads, key_size, values = (
            file.get("{arch}.ssm." + key, int)
            for key in ("group_count", "time_step_rank", "state_size", "inner_size")
        )
        sizes = file.get("{arch}.embedding_length", int), keys, heads, key_size
        names |= hybrid_checkpoints.names(file.architecture, *sizes, values // max(heads, 1))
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
