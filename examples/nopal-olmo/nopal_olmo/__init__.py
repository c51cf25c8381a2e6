"""The first OLMo, with two custom ops to show how: a LayerNorm without weights, and a clamp."""

from collections.abc import Generator

from nopal.plugin import Architecture, Config, Layer, ModelFile, Rope, Scope, Value, hookimpl, ops
from nopal.plugin.convert import Checkpoint, Conversion
from nopal.plugin.text import PreTokenizer, Tokenizer
from nopal_olmo.custom import clamp, layer_norm

QKV = tuple[Value, Value, Value]


@hookimpl
def architecture() -> Architecture:
    return Architecture("olmo", "OLMo 1B and 7B")


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "olmo"


@hookimpl
def load_config(file: ModelFile) -> Config:
    return Config.from_file(file, norm_eps=file.get("{arch}.attention.layer_norm_epsilon", float))


@hookimpl
def rope(layer: Layer) -> Rope:
    return Rope.from_file(layer.file, layer.config.head_size, "adjacent")


@hookimpl(wrapper=True)
def project_qkv(layer: Layer) -> Generator[None, QKV, QKV]:
    q, k, v = yield
    limit = layer.file.get("{arch}.attention.clamp_kqv", float, 0.0)
    return (clamp(q, limit), clamp(k, limit), clamp(v, limit)) if limit else (q, k, v)


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    x = ops.add(x, layer.attention(layer_norm(x, layer.config.norm_eps)))
    return ops.add(x, layer.feed_forward(layer_norm(x, layer.config.norm_eps)))


@hookimpl
def logits(x: Value, model: Scope) -> Value:
    head = "output" if model.has("output") else "embedding"
    return model.linear(layer_norm(x, model.config.norm_eps), head, model.config.vocab)


@hookimpl
def tokenizer(file: ModelFile) -> Tokenizer:
    words = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
    return Tokenizer(file, pre_tokenizer=PreTokenizer(words, normalize="NFC"))


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "olmo":
        return None
    checkpoint.require("hidden_act", "silu")
    metadata = {
        "{arch}.attention.layer_norm_epsilon": 1e-5,
        "{arch}.attention.clamp_kqv": checkpoint.get("clip_qkv", float, None),
    }
    return Conversion("olmo", metadata=metadata, pairing="adjacent", pre_tokenizer="olmo")
