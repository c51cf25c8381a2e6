"""A plain pre-norm decoder. It is a plugin like any other, and answers last."""

from nopal import text
from nopal.files import ModelFile
from nopal.graph import ops
from nopal.graph.config import Config
from nopal.graph.rope import Rope
from nopal.graph.values import Value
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
        "attn_output": "blk.{layer}.attn_output",
        "ffn_norm": "blk.{layer}.ffn_norm",
        "gate": "blk.{layer}.ffn_gate",
        "up": "blk.{layer}.ffn_up",
        "down": "blk.{layer}.ffn_down",
        "output_norm": "output_norm",
        "output": "output",
    }


@hookimpl
def rope(layer: Layer) -> Rope:
    return Rope.from_file(layer.file, layer.config.head_size, "halves")


@hookimpl
def project_qkv(x: Value, layer: Layer) -> tuple[Value, Value, Value]:
    c = layer.config
    return (
        layer.linear(x, "q", c.heads * c.head_size),
        layer.linear(x, "k", c.kv_heads * c.head_size),
        layer.linear(x, "v", c.kv_heads * c.head_size),
    )


@hookimpl
def attention(x: Value, layer: Layer) -> Value:
    c = layer.config
    q, k, v = layer.project_qkv(x)
    mixed = ops.attend(layer.rotate(q), layer.rotate(k), v, c.head_size, window=c.window)
    return layer.linear(mixed, "attn_output", c.hidden)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    c = layer.config
    gate = ops.activate(layer.linear(x, "gate", c.ffn), "silu")
    return layer.linear(ops.mul(gate, layer.linear(x, "up", c.ffn)), "down", c.hidden)


@hookimpl
def embed(model: Scope) -> Value:
    return ops.embed(model.tensor("embedding", (model.config.vocab, model.config.hidden)))


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    x = ops.add(x, layer.attention(layer.norm(x, "attn_norm")))
    return ops.add(x, layer.feed_forward(layer.norm(x, "ffn_norm")))


@hookimpl
def logits(x: Value, model: Scope) -> Value:
    head = "output" if model.has("output") else "embedding"
    return model.linear(model.norm(x, "output_norm"), head, model.config.vocab)


@hookimpl
def tokenizer(file: ModelFile) -> text.Tokenizer:
    return text.Tokenizer(file)


@hookimpl
def chat_template(file: ModelFile, tokenizer: text.Tokenizer) -> text.ChatTemplate:
    return text.ChatTemplate.from_file(file, tokenizer)
