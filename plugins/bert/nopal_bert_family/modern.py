"""ModernBERT: norms before each branch, RoPE, a gated FFN, and a window in most layers."""

from typing import Literal

from nopal.plugin import (
    Architecture,
    Config,
    Layer,
    ModelError,
    ModelFile,
    Reranker,
    Rope,
    Scope,
    Value,
    hookimpl,
    ops,
)
from nopal_bert_family.modern_checkpoints import adapter_layout, convert

__all__ = ["adapter_layout", "convert"]

Activation = Literal["gelu", "gelu_tanh", "silu"]
FUNCTIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


@hookimpl
def architecture() -> Architecture:
    return Architecture("modern-bert", "ModernBERT, to embed and rerank")


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "modern-bert"


@hookimpl
def load_config(file: ModelFile) -> Config:
    # Some converters write the epsilon of these LayerNorms under the RMS norm's key.
    eps = file.get("{arch}.attention.layer_norm_rms_epsilon", float, 1e-5)
    eps = file.get("{arch}.attention.layer_norm_epsilon", float, eps)
    c = Config.from_file(file, norm_eps=eps)
    period = max(file.get("{arch}.attention.sliding_window_pattern", int, 3), 1)
    window = c.window and c.window // 2 + 1  # the file's reaches half its size each way
    return Config.from_file(
        file,
        norm_eps=eps,
        encoder=True,
        gate_function=_function(file, "{arch}.hidden_activation"),
        per_layer={"window": [window if index % period else 0 for index in range(c.layers)]},
    )


@hookimpl
def rope(layer: Layer) -> Rope | None:
    if not layer.config.window:
        return None
    base = layer.file.get("{arch}.rope.freq_base_swa", float, 10000.0)
    return Rope.from_base(base, layer.config.head_size, "halves")


@hookimpl
def embed(model: Scope) -> Value:
    table = model.tensor("embedding", (model.config.vocab, model.config.hidden))
    return model.layer_norm(ops.embed(table), "token_embd_norm")


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value:
    gate, up = layer.linears(x, "up", [layer.config.ffn] * 2)
    return layer.linear(layer.gated(gate, up), "down", x.width)


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    x = ops.add(x, layer.attention(layer.layer_norm(x, "attn_norm") if layer.index else x))
    return ops.add(x, layer.feed_forward(layer.layer_norm(x, "ffn_norm")))


@hookimpl
def logits(x: Value, model: Scope) -> Value:
    return model.layer_norm(x, "output_norm")


@hookimpl
def reranker(x: Value, model: Scope) -> Reranker | None:
    if not model.has("cls.output"):
        return None
    x = ops.activate(model.linear(x, "cls"), _function(model.file, "{arch}.classifier.activation"))
    logit = model.linear(model.layer_norm(x, "cls.norm"), "cls.output", 1)
    first = model.file.get("{arch}.classifier.pooling_type", int, 1) == 2
    return Reranker(logit, "cls" if first else "mean")


def _function(file: ModelFile, key: str) -> Activation:
    name = file.get(key, str, "gelu")
    if name not in FUNCTIONS:
        raise ModelError(f"{file.path}: the activation {name!r} is not one of {list(FUNCTIONS)}")
    return FUNCTIONS[name]
