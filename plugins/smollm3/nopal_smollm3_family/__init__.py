"""SmolLM3 is Llama, except that every fourth layer has no RoPE."""

from nopal.plugin import Architecture, Layer, ModelFile, Value, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion

PERIOD = 4  # no GGUF key gives it


@hookimpl
def architecture() -> Architecture:
    aliases = dict.fromkeys(("smollm3", "smollm3:3b"), "HuggingFaceTB/SmolLM3-3B")
    return Architecture("smollm3", "SmolLM3", extends="llama", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "smollm3"


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    if (layer.index + 1) % PERIOD:
        return None
    return layer.linear(layer.attend(*layer.project_qkv(x)), "attn_output", x.width)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "smollm3":
        return None
    layers = range(1, checkpoint.get("num_hidden_layers", int) + 1)
    checkpoint.require("no_rope_layers", [int(n % PERIOD != 0) for n in layers])
    checkpoint.require("no_rope_layer_interval", PERIOD)
    checkpoint.require("use_sliding_window", False)
    checkpoint.require("hidden_act", "silu")
    return Conversion("smollm3", pairing="adjacent")
