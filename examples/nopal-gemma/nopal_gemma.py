"""Gemma 2: a norm on each side of each branch, GELU, softcaps, and a window on even layers."""

from collections.abc import Generator, Iterator, Sequence
from itertools import groupby

from nopal.plugin import Architecture, Layer, ModelFile, Scope, Value, hookimpl, ops
from nopal.plugin.text import ChatTemplate, Marker, Message, Tokenizer


@hookimpl
def architecture() -> Architecture:
    return Architecture("gemma2", "Gemma 2")


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "gemma2"


@hookimpl(wrapper=True)
def embed(model: Scope) -> Generator[None, Value, Value]:
    return ops.scale((yield), model.config.hidden**0.5)


@hookimpl
def attention(x: Value, layer: Layer) -> Value:
    c = layer.config
    q, k, v = layer.project_qkv(x)
    q, k = layer.rotate(q), layer.rotate(k)
    # No key says that the 27B model, which has 46 layers, scales its scores differently.
    scale = (c.hidden / c.heads if c.layers == 46 else c.head_size) ** -0.5
    window = 0 if layer.index % 2 else c.window or 4096
    cap = layer.file.get("{arch}.attn_logit_softcapping", float, 50.0)
    mixed = ops.attend(q, k, v, c.head_size, scale=scale, window=window, softcap=cap)
    return layer.linear(mixed, "attn_output", c.hidden)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    c = layer.config
    gate = ops.activate(layer.linear(x, "gate", c.ffn), "gelu_tanh")
    return layer.linear(ops.mul(gate, layer.linear(x, "up", c.ffn)), "down", c.hidden)


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    # Gemma's norms multiply by 1 + weight. A GGUF holds that sum.
    mixed = layer.attention(layer.norm(x, "attn_norm"))
    x = ops.add(x, layer.norm(mixed, "blk.{layer}.post_attention_norm"))
    fed = layer.feed_forward(layer.norm(x, "ffn_norm"))
    return ops.add(x, layer.norm(fed, "blk.{layer}.post_ffw_norm"))


@hookimpl(wrapper=True)
def logits(model: Scope) -> Generator[None, Value, Value]:
    x = yield
    cap = model.file.get("{arch}.final_logit_softcapping", float, 30.0)
    return ops.scale(ops.activate(ops.scale(x, 1 / cap), "tanh"), cap) if cap else x


@hookimpl
def tokenizer(file: ModelFile) -> Tokenizer:
    return Tokenizer(file, space_prefix=False)


def turns(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    """Gemma has no system role, so all that comes between two replies is one user turn."""
    for replying, run in groupby(messages, lambda message: message.role == "assistant"):
        text = "\n\n".join(message.content for message in run).strip()
        yield from (Marker("<start_of_turn>"), "model\n" if replying else "user\n", text)
        yield from (Marker("<end_of_turn>"), "\n")
    yield from (Marker("<start_of_turn>"), "model\n")


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    return ChatTemplate.from_file(file, tokenizer, stock=[ChatTemplate(tokenizer, turns)])
