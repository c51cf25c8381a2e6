"""Mistral. Most files say `llama`, and the maths is Llama's, with two additions.

Mixtral has experts, and `mistral3` files sharpen attention as the position grows.
"""

from nopal.plugin import Architecture, Layer, ModelError, ModelFile, Value, hookimpl, ops
from nopal_mistral.chat import chat_template, dialect
from nopal_mistral.checkpoints import adapter_layout, convert
from nopal_mistral.pixtral import convert_tower, tower

__all__ = ["adapter_layout", "chat_template", "convert", "convert_tower", "dialect", "tower"]


@hookimpl
def architecture() -> Architecture:
    aliases = {
        "mistral:7b": "bartowski/Mistral-7B-Instruct-v0.3-GGUF:Q4_K_M",
        "mistral-nemo:12b": "bartowski/Mistral-Nemo-Instruct-2407-GGUF:Q4_K_M",
        "mixtral:8x7b": "mradermacher/Mixtral-8x7B-Instruct-v0.1-GGUF:Q4_K_M",
        "ministral-3:8b": "mistralai/Ministral-3-8B-Instruct-2512-GGUF:Q4_K_M",
    }
    aliases |= {name.partition(":")[0]: repo for name, repo in aliases.items()}
    aliases["ministral-3:3b"] = "mistralai/Ministral-3-3B-Instruct-2512-GGUF:Q4_K_M"
    summary = "Mistral 7B, Nemo, Mixtral, Ministral 3"
    return Architecture("mistral", summary, extends="llama", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    if file.architecture != "llama":
        return file.architecture == "mistral3"
    # general.name is unreliable and Llama 2 also writes [INST], so the vocabulary decides.
    tokens = file.get("tokenizer.ggml.tokens", tuple, ())
    since_v3 = tokens[3:5] == ("[INST]", "[/INST]")
    before_v3 = tokens[260:261] + tokens[272:273] == ("▁▁▁▁", "▁the")
    return since_v3 or before_v3 or file.get("{arch}.expert_count", int, 0) > 0


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    growth = layer.file.get("{arch}.attention.temperature_scale", float, 0.0)
    if not growth:
        return None
    if "mistral sharpness" not in layer.shared:
        trained = layer.file.get("{arch}.rope.scaling.original_context_length", int)
        if trained < 1:
            raise ModelError(f"original_context_length must be at least 1, not {trained}")
        spans = ops.add(ops.activate(ops.divide(ops.position(), trained), "floor"), 1)
        layer.shared["mistral sharpness"] = ops.add(
            ops.scale(ops.activate(spans, "log"), growth), 1
        )
    q, k, v = layer.project_qkv(x)
    q = ops.mul(layer.rotate(q), layer.shared["mistral sharpness"])
    return layer.linear(layer.attend(q, layer.rotate(k), v), "attn_output", x.width)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if not layer.file.get("{arch}.expert_count", int, 0):
        return None
    scores = layer.linear(x, "router")
    chosen = ops.top_k(scores, layer.file.get("{arch}.expert_used_count", int))
    return layer.experts(x, chosen, ops.softmax(ops.take(scores, chosen)))
