"""A plain pre-norm decoder. It is a plugin like any other, and answers last."""

from nopal import text
from nopal.files import ModelFile
from nopal.graph import ops
from nopal.graph.config import Config
from nopal.graph.rope import Rope
from nopal.graph.values import Value
from nopal.hooks.heads import embedding_head as embedding_head
from nopal.hooks.heads import reranker as reranker
from nopal.hooks.scopes import Layer, Scope
from nopal.hooks.specs import hookimpl


@hookimpl
def load_config(file: ModelFile) -> Config:
    return Config.from_file(file)


@hookimpl
def tensor_names() -> dict[str, str]:
    return {
        "embedding": "token_embd",
        "attn_norm": "blk.{layer}.attn_norm",
        "q": "blk.{layer}.attn_q",
        "k": "blk.{layer}.attn_k",
        "v": "blk.{layer}.attn_v",
        "qkv": "blk.{layer}.attn_qkv",
        "attn_output": "blk.{layer}.attn_output",
        "ffn_norm": "blk.{layer}.ffn_norm",
        "gate": "blk.{layer}.ffn_gate",
        "up": "blk.{layer}.ffn_up",
        "down": "blk.{layer}.ffn_down",
        "router": "blk.{layer}.ffn_gate_inp",
        "gate_experts": "blk.{layer}.ffn_gate_exps",
        "up_experts": "blk.{layer}.ffn_up_exps",
        "gate_up_experts": "blk.{layer}.ffn_gate_up_exps",
        "down_experts": "blk.{layer}.ffn_down_exps",
        "shared_gate": "blk.{layer}.ffn_gate_shexp",
        "shared_up": "blk.{layer}.ffn_up_shexp",
        "shared_down": "blk.{layer}.ffn_down_shexp",
        "output_norm": "output_norm",
        "output": "output",
    }


@hookimpl
def rope(layer: Layer) -> Rope:
    return Rope.from_file(layer.file, layer.config.head_size, "halves")


@hookimpl
def project_qkv(x: Value, layer: Layer) -> tuple[Value, Value, Value]:
    c = layer.config
    sizes = {"q": c.heads * c.head_size} | dict.fromkeys("kv", c.kv_heads * c.head_size)
    if layer.has("qkv") and not layer.has("q"):
        q, k, v = layer.linears(x, "qkv", list(sizes.values()))
    else:
        q, k, v = (layer.linear(x, role, rows) for role, rows in sizes.items())
    return q, k, v


@hookimpl
def attention(x: Value, layer: Layer) -> Value:
    q, k, v = layer.project_qkv(x)
    mixed = layer.attend(layer.rotate(q), layer.rotate(k), v)
    return layer.linear(mixed, "attn_output", layer.config.hidden)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    c = layer.config
    inner = layer.gated(layer.linear(x, "gate", c.ffn), layer.linear(x, "up", c.ffn))
    return layer.linear(inner, "down", c.hidden)


@hookimpl
def embed(model: Scope) -> Value:
    c = model.config
    x = _scaled(ops.embed(model.tensor("embedding", (c.vocab, c.hidden))), c.scale_embedding)
    x = x if c.encoder else ops.with_images(x)
    return x if c.streams == 1 else ops.repeat(x, c.streams)


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    factor = layer.config.scale_branches
    x = ops.add(x, _scaled(layer.attention(layer.norm(x, "attn_norm")), factor))
    return ops.add(x, _scaled(layer.feed_forward(layer.norm(x, "ffn_norm")), factor))


@hookimpl
def logits(x: Value, model: Scope) -> Value:
    c = model.config
    if c.encoder:
        return model.norm(x, "output_norm") if model.has("output_norm") else x
    head = "output" if model.has("output") else "embedding"
    x = model.linear(model.norm(x, "output_norm"), head, c.vocab)
    if not c.cap_logits:
        return _scaled(x, c.scale_logits)
    squeezed = ops.activate(ops.scale(x, c.scale_logits / c.cap_logits), "tanh")
    return ops.scale(squeezed, c.cap_logits)


@hookimpl
def tokenizer(file: ModelFile) -> text.Tokenizer:
    return text.Tokenizer(file)


@hookimpl
def chat_template(file: ModelFile, tokenizer: text.Tokenizer) -> text.ChatTemplate:
    return text.ChatTemplate.from_file(file, tokenizer)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else ops.scale(x, factor)
