"""Converting Hugging Face checkpoints of Gemma 2, 3 and 4."""

from typing import Any

from nopal.plugin import ModelError, ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, layer_names
from nopal_gemma_family import fourth_checkpoints

NAMES = {
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **layer_names(
        {
            "self_attn.q_norm": "attn_q_norm",
            "self_attn.k_norm": "attn_k_norm",
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "experts.down_proj": "ffn_down_exps.weight",
        }
    ),
}
# Gemma's configs leave out whatever equals transformers' default.
COMMON = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rms_norm_eps": 1e-6}
DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": {"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "gemma4": {
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            },
        },
    },
}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    architecture = checkpoint.model_type.removesuffix("_text").removesuffix("_assistant")
    if architecture not in DEFAULTS:
        return None
    if architecture == "gemma3" and checkpoint.config.get("use_bidirectional_attention") is True:
        return None  # it is EmbeddingGemma
    checkpoint = checkpoint.with_defaults(**COMMON, **DEFAULTS[architecture])
    checkpoint.require("hidden_activation", "gelu_pytorch_tanh")
    checkpoint.require("use_bidirectional_attention", False, "vision")
    if architecture != "gemma2":
        checkpoint.require("attn_logit_softcapping")
    usual = 2 if architecture == "gemma2" else 6
    windowed = _windowed(checkpoint, usual)
    metadata: dict[str, Any] = {
        "{arch}.attention.sliding_window": checkpoint.get("sliding_window", int, 4096)
    }
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        metadata[f"{{arch}}.{key}"] = checkpoint.get(key, float, 0.0 if usual == 2 else None)
    if architecture == "gemma4":
        return fourth_checkpoints.conversion(checkpoint, NAMES, metadata, windowed)
    if windowed != _one_in(usual, len(windowed)):
        metadata["{arch}.attention.sliding_window_pattern"] = windowed
    if (size := checkpoint.get("query_pre_attn_scalar", float, 256.0)) <= 0:
        raise ModelError(f"query_pre_attn_scalar must be positive, not {size}")
    return Conversion(
        architecture,
        names=NAMES,
        metadata=metadata | {"{arch}.attention.scale": size**-0.5},
        transforms={"*norm.weight": lambda weight: weight + 1},
        rope_types=["per-layer"] if architecture == "gemma3" else [],
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=NAMES)


def _windowed(checkpoint: Checkpoint, period: int) -> list[bool]:
    if kinds := checkpoint.get("layer_types", list, None):
        return [kind == "sliding_attention" for kind in kinds]
    if "gemma3" in checkpoint.model_type:
        period = checkpoint.get("sliding_window_pattern", int, period)
    return _one_in(period, checkpoint.layers)


def _one_in(period: int, layers: int) -> list[bool]:
    return [(index + 1) % max(period, 1) != 0 for index in range(layers)]
