"""Converting Hugging Face checkpoints of Granite."""

from nopal.plugin import hookimpl
from nopal.plugin.convert import Checkpoint, Conversion

SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "granite":
        return None
    checkpoint.require("hidden_act", "silu")
    metadata = {f"{{arch}}.{key}": checkpoint.get(name, float, 1.0) for key, name in SCALES.items()}
    return Conversion("granite", metadata=metadata, pairing="adjacent")
