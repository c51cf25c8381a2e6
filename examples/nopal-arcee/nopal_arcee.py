"""Arcee's AFM is Llama, except that its FFN has no gate, and squares a ReLU."""

from nopal.plugin import Architecture, Layer, ModelFile, Value, hookimpl, ops
from nopal.plugin.convert import Checkpoint, Conversion


@hookimpl
def architecture() -> Architecture:
    return Architecture("arcee", "AFM", extends="llama", aliases={"afm": "arcee-ai/AFM-4.5B"})


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "arcee"


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    inner = ops.activate(layer.linear(x, "up", layer.config.ffn), "relu")
    return layer.linear(ops.mul(inner, inner), "down", x.width)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "arcee":
        return None
    checkpoint.require("hidden_act", "relu2")
    return Conversion("arcee", pairing="adjacent")
