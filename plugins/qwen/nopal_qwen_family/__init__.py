"""Qwen. 2 is the plain decoder with QKV biases, 3 normalizes heads, and the rest are `hybrid`."""

from collections.abc import Generator

from nopal.plugin import Architecture, Config, Layer, ModelFile, Scope, Value, hookimpl, ops
from nopal_qwen_family import hybrid
from nopal_qwen_family.aliases import ALIASES
from nopal_qwen_family.chat import chat_template, dialect
from nopal_qwen_family.checkpoints import adapter_layout, convert
from nopal_qwen_family.head import draft_head
from nopal_qwen_family.vision import rope, tower
from nopal_qwen_family.vision_checkpoints import convert_tower

__all__ = [
    "adapter_layout",
    "chat_template",
    "convert",
    "convert_tower",
    "dialect",
    "draft_head",
    "rope",
    "tower",
]

QKV = tuple[Value, Value, Value]
HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
POST_NORM = "blk.{layer}.post_attention_norm"


@hookimpl
def architecture() -> Architecture:
    return Architecture("qwen", "Qwen2 to Qwen3.5, with or without experts", aliases=ALIASES)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", *HYBRIDS)


@hookimpl
def load_config(file: ModelFile) -> Config:
    # The last layers may be a draft head.
    extra = file.get("{arch}.nextn_predict_layers", int, 0)
    sizes = {"layers": file.get("{arch}.block_count", int) - max(extra, 0)}
    if f"{file.architecture}.feed_forward_length" not in file.metadata:
        sizes["ffn"] = file.get("{arch}.expert_feed_forward_length", int)
    return Config.from_file(file, **sizes)


@hookimpl
def tensor_names() -> dict[str, str]:
    heads = {f"{r}_norm": f"blk.{{layer}}.attn_{r}_norm" for r in "qk"}
    return heads | {"shared_router": "blk.{layer}.ffn_gate_inp_shexp"}


@hookimpl
def embed(model: Scope) -> None:
    """Leave the embedding to the default, and set aside the layers that do not run."""
    model.ignore_layers(range(model.config.layers, model.file.get("{arch}.block_count", int)))


@hookimpl(wrapper=True)
def project_qkv(layer: Layer) -> Generator[None, QKV, QKV]:
    q, k, v = yield
    if layer.file.architecture == "qwen2":
        return q, k, v
    size = layer.config.head_size
    return layer.norm(q, "q_norm", size), layer.norm(k, "k_norm", size), v


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    if layer.file.architecture not in HYBRIDS:
        return None
    return hybrid.delta_net(x, layer) if hybrid.recurs(layer) else hybrid.gated_attention(x, layer)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if not layer.routed:
        return None
    scores = layer.linear(x, "router")
    chosen = ops.top_k(scores, layer.file.get("{arch}.expert_used_count", int))
    if layer.file.get("{arch}.expert_weights_norm", bool, True):
        weights = ops.softmax(ops.take(scores, chosen))
    else:
        weights = ops.take(ops.softmax(scores), chosen)
    routed = layer.experts(x, chosen, weights)
    if layer.file.architecture in ("qwen3moe", "qwen3vlmoe"):
        return routed
    share = ops.activate(layer.linear(x, "shared_router", 1), "sigmoid")
    return ops.add(routed, ops.mul(layer.shared_expert(x), share))


@hookimpl
def block(x: Value, layer: Layer) -> Value | None:
    deep = layer.index < layer.file.get("{arch}.n_deepstack_layers", int, 0)
    if layer.file.architecture not in HYBRIDS and not deep:
        return None
    x = ops.add(x, layer.attention(layer.norm(x, "attn_norm")))
    x = ops.add(x, layer.feed_forward(layer.norm(x, "ffn_norm" if deep else POST_NORM)))
    if deep:  # what the tower had at one of its earlier layers
        x = ops.add(x, ops.with_images(ops.constant([0] * x.width), layer.index + 1))
    return x
