"""Converting Hugging Face checkpoints of Mistral, which become `llama` files."""

from nopal.plugin import hookimpl
from nopal.plugin.convert import Checkpoint, Conversion


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "mistral":
        return None
    checkpoint.require("hidden_act", "silu", "swish")
    checkpoint.require("layer_types")  # Ministral 8B, whose windows vary by layer
    # In transformers a null means no window, but a missing key means that of v0.1.
    stated = "sliding_window" in checkpoint.config
    window = checkpoint.get("sliding_window", int, None if stated else 4096)
    metadata = {"{arch}.attention.sliding_window": window}
    return Conversion("llama", pairing="adjacent", metadata=metadata)
