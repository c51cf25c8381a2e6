"""The standard GGUF keys of a decoder, from config.json."""

import math
from typing import Any

from nopal.errors import ModelError
from nopal.hooks.conversion import Checkpoint, Conversion


def model_metadata(checkpoint: Checkpoint, conversion: Conversion) -> dict[str, Any]:
    heads = checkpoint.get("num_attention_heads", int)
    context = checkpoint.get("max_position_embeddings", int, 2048)
    keys = {
        "block_count": checkpoint.get("num_hidden_layers", int),
        "context_length": context,
        "embedding_length": checkpoint.get("hidden_size", int),
        "feed_forward_length": checkpoint.get("intermediate_size", int),
        "attention.head_count": heads,
        "attention.head_count_kv": checkpoint.get("num_key_value_heads", int, heads),
        "attention.key_length": checkpoint.head_size,
        "attention.value_length": checkpoint.head_size,
        "attention.layer_norm_rms_epsilon": checkpoint.get("rms_norm_eps", float, None),
        "rope.dimension_count": checkpoint.rope_width,
        **_rope(checkpoint, conversion, context),
    }
    return {f"{{arch}}.{key}": value for key, value in keys.items()}


def _rope(checkpoint: Checkpoint, conversion: Conversion, context: int) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "freq_base": checkpoint.get("rope.theta", float, 10000.0),
        "freq_base_swa": checkpoint.get("rope_local_base_freq", float, None),
    }
    if checkpoint.get("rope.type", str) == "per-layer" and "per-layer" in conversion.rope_types:
        windowed = checkpoint.for_layers("sliding_attention")
        checkpoint = checkpoint.for_layers("full_attention")
        keys["freq_base"] = checkpoint.get("rope.theta", float)
        keys["freq_base_swa"] = windowed.get("rope.theta", float)
        if windowed.get("rope.type", str) not in ("default", "per-layer"):
            raise ModelError(
                f"{checkpoint.folder} scales the RoPE of its sliding_attention layers, which GGUF "
                "cannot say"
            )
    if checkpoint.get("rope.type", str) not in ("default", *conversion.rope_types):
        scaling = _scaling(checkpoint, conversion, context)
        keys |= {f"scaling.{key}": value for key, value in scaling.items()}
    return {f"rope.{key}": value for key, value in keys.items()}


def _scaling(checkpoint: Checkpoint, conversion: Conversion, context: int) -> dict[str, Any]:
    kind = checkpoint.get("rope.type", str)
    if kind == "linear":
        return {"type": kind, "factor": checkpoint.get("rope.factor", float)}
    if kind == "yarn":
        # llama.cpp ignores the key, so only a plugin that writes it may have it off.
        stated = "{arch}.rope.scaling.yarn_truncate" in conversion.metadata
        if not stated and not checkpoint.get("rope.truncate", bool, True):
            raise ModelError(
                f"{checkpoint.folder} uses YaRN with truncate off, which is not supported for "
                f"{checkpoint.model_type}"
            )
        return _yarn(checkpoint, context)
    supported = ", ".join(sorted({"linear", "yarn", *conversion.rope_types}))
    raise ModelError(
        f"{checkpoint.folder} uses the RoPE scaling type {kind!r}; supported for "
        f"{checkpoint.model_type} are {supported}"
    )


def _yarn(checkpoint: Checkpoint, context: int) -> dict[str, Any]:
    trained = checkpoint.get("rope.original_max_position_embeddings", int, context)
    factor = checkpoint.get("rope.factor", float, context / max(trained, 1))

    def gain(strength: float) -> float:
        return 1 + 0.1 * abs(strength) * math.log(max(factor, 1))

    over, under = (
        checkpoint.get(f"rope.{key}", float, 0.0) for key in ("mscale", "mscale_all_dim")
    )
    usual = gain(over) / gain(under) if over and under else gain(1)
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": trained,
        "yarn_beta_fast": checkpoint.get("rope.beta_fast", float, None) or None,
        "yarn_beta_slow": checkpoint.get("rope.beta_slow", float, None) or None,
        # A runtime applies gain(1) by itself, and multiplies it by this key.
        "attn_factor": checkpoint.get("rope.attention_factor", float, usual) / gain(1),
    }
