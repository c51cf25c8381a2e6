"""Converting Hugging Face checkpoints of Phi-3, whose projections are already fused."""

import math

from nopal.plugin import ModelError, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion

NAMES = {
    "model.layers.{layer}.self_attn.qkv_proj": "blk.{layer}.attn_qkv",
    "model.layers.{layer}.mlp.gate_up_proj": "blk.{layer}.ffn_up",
}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "phi3":
        return None
    checkpoint.require("hidden_act", "silu", "swish")
    trained = checkpoint.get("rope.original_max_position_embeddings", int, 4096)
    metadata: dict[str, float] = {
        "{arch}.attention.sliding_window": checkpoint.get("sliding_window", int, 0),
        "{arch}.rope.scaling.original_context_length": trained,
    }
    vectors = {}
    own = ["longrope", "yarn"]  # some early configs call LongRoPE "yarn"
    if checkpoint.get("rope.type", str) in own:
        metadata["{arch}.rope.scaling.attn_factor"] = _magnitude(checkpoint, trained)
        for which in ("long", "short"):
            vectors[f"rope_factors_{which}.weight"] = checkpoint.get(f"rope.{which}_factor", list)
    return Conversion("phi3", names=NAMES, metadata=metadata, vectors=vectors, rope_types=own)


def _magnitude(checkpoint: Checkpoint, trained: int) -> float:
    if trained < 2:
        raise ModelError(f"original_max_position_embeddings must be at least 2, not {trained}")
    stretch = checkpoint.get("max_position_embeddings", int) / trained
    stretch = max(checkpoint.get("rope.factor", float, stretch), 1)
    return checkpoint.get("rope.attention_factor", float, math.sqrt(1 + math.log(stretch, trained)))
