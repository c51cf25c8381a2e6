"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace

from nopal.plugin import Architecture, Config, Layer, ModelFile, Rope, Value, hookimpl, ops
from nopal_gpt_oss_family.chat import chat_template, dialect
from nopal_gpt_oss_family.checkpoints import adapter_layout, convert

__all__ = ["adapter_layout", "chat_template", "convert", "dialect"]

LIMIT, SHARPNESS = 7.0, 1.702


@hookimpl
def architecture() -> Architecture:
    aliases = {f"gpt-oss:{size}": f"ggml-org/gpt-oss-{size}-GGUF:MXFP4" for size in ("20b", "120b")}
    aliases["gpt-oss"] = aliases["gpt-oss:20b"]
    return Architecture("gpt-oss", "gpt-oss 20B and 120B", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "gpt-oss"


@hookimpl
def load_config(file: ModelFile) -> Config:
    c = Config.from_file(file)
    windows = [0 if index % 2 else c.window for index in range(c.layers)]
    return replace(c, per_layer={**c.per_layer, "window": windows})


@hookimpl
def tensor_names() -> dict[str, str]:
    return {"ffn_norm": "blk.{layer}.post_attention_norm", "sinks": "blk.{layer}.attn_sinks"}


@hookimpl
def rope(layer: Layer) -> Rope:
    return Rope.from_file(layer.file, layer.config.head_size, "halves", truncate=False)


@hookimpl
def attention(x: Value, layer: Layer) -> Value:
    q, k, v = layer.project_qkv(x)
    mixed = layer.attend(layer.rotate(q), layer.rotate(k), v, sinks=layer.tensor("sinks"))
    return layer.linear(mixed, "attn_output", x.width)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    scores = layer.linear(x, "router")
    chosen = ops.top_k(scores, layer.file.get("{arch}.expert_used_count", int))
    return layer.experts(x, chosen, ops.softmax(ops.take(scores, chosen)), _gated)


def _gated(gate: Value, up: Value) -> Value:
    gate = ops.clamp(gate, high=LIMIT)
    gate = ops.mul(gate, ops.activate(ops.scale(gate, SHARPNESS), "sigmoid"))
    return ops.mul(gate, ops.add(ops.clamp(up, -LIMIT, LIMIT), 1))
