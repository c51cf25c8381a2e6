"""Converting Hugging Face checkpoints of Mistral and Mixtral, which become `llama` files.

Ministral 3 and the language models of Mistral Small 3 become `mistral3` files.
"""

from typing import Any

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names

ROLES = {"w1": "gate", "w3": "up", "w2": "down"}
EXPERT_NAMES = layer_names(
    {
        "block_sparse_moe.gate": "ffn_gate_inp",
        **{f"block_sparse_moe.experts.{{expert}}.{w}": f"ffn_{r}_exps" for w, r in ROLES.items()},
        "mlp.gate": "ffn_gate_inp",  # transformers' own spelling, with the experts stacked
        "mlp.experts.down_proj": "ffn_down_exps.weight",
    }
)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    kind = checkpoint.model_type
    third = kind in ("mistral3", "ministral3")
    if kind == "mistral3":
        kind = checkpoint.get("text_config", dict, {}).get("model_type", "mistral")
    if kind not in ("mistral", "mixtral", "ministral3"):
        return None
    checkpoint.require("hidden_act", "silu", "swish")
    checkpoint.require("layer_types")  # Ministral 8B, whose windows vary by layer
    checkpoint.require("is_causal", True)
    checkpoint = checkpoint.with_defaults(rms_norm_eps=1e-6 if kind == "mistral" else 1e-5)
    names, keys = dict(EXPERT_NAMES), dict[str, Any]()
    if kind == "mistral":
        # In transformers a null means no window, but a missing key means that of v0.1.
        checkpoint = checkpoint.with_defaults(sliding_window=4096)
    elif kind == "mixtral":
        checkpoint = checkpoint.with_defaults(rope_theta=1e6)
        size = checkpoint.get("intermediate_size", int)
        halves = [Part("ffn_gate_exps.weight", rows=slice(size))]
        halves += [Part("ffn_up_exps.weight", rows=slice(size, None))]
        names |= layer_names({"mlp.experts.gate_up_proj": halves})
        keys["expert_count"] = checkpoint.get("num_local_experts", int, 8)
        keys["expert_used_count"] = checkpoint.get("num_experts_per_tok", int, 2)
    else:
        checkpoint = checkpoint.with_defaults(head_dim=128)
        keys = _sharpening(checkpoint)
    keys["attention.sliding_window"] = checkpoint.get("sliding_window", int, None)
    return Conversion(
        "mistral3" if third else "llama",
        names=names,
        metadata={f"{{arch}}.{key}": value for key, value in keys.items()},
        pairing="adjacent",
        config=checkpoint.config,
    )


@hookimpl
def adapter_layout(file: ModelFile) -> Conversion:
    return Conversion(file.architecture, names=EXPERT_NAMES)


def _sharpening(checkpoint: Checkpoint) -> dict[str, Any]:
    trained = checkpoint.get("rope.original_max_position_embeddings", int)
    keys: dict[str, Any] = {
        "attention.temperature_scale": checkpoint.get("rope.llama_4_scaling_beta", float),
        "rope.scaling.original_context_length": trained,
    }
    over, under, gain = (
        checkpoint.get(f"rope.{key}", float, None)
        for key in ("mscale", "mscale_all_dim", "attention_factor")
    )
    if over == 1 and under and gain is None:  # the same magnitude, as llama.cpp spells it
        keys |= {"rope.scaling.yarn_log_multiplier": under, "rope.scaling.attn_factor": None}
    return keys
