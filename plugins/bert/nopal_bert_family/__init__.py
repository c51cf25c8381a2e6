"""BERT encoders, whose norms follow each residual. Nomic's have RoPE and a gated FFN.

ModernBERT is in `modern`.
"""

from dataclasses import replace

from nopal.plugin import (
    Architecture,
    Config,
    Layer,
    ModelError,
    ModelFile,
    Reranker,
    Scope,
    Value,
    hookimpl,
    ops,
)
from nopal_bert_family.checkpoints import adapter_layout, convert

__all__ = ["adapter_layout", "convert"]


@hookimpl
def architecture() -> Architecture:
    aliases = {
        "all-minilm": "sentence-transformers/all-MiniLM-L6-v2",
        "all-minilm:22m": "sentence-transformers/all-MiniLM-L6-v2",
        "all-minilm:33m": "sentence-transformers/all-MiniLM-L12-v2",
        "bge-large": "BAAI/bge-large-en-v1.5",
        "mxbai-embed-large": "mixedbread-ai/mxbai-embed-large-v1",
        "ms-marco-minilm": "cross-encoder/ms-marco-MiniLM-L6-v2",
        "nomic-embed-text": "nomic-ai/nomic-embed-text-v1.5-GGUF:F16",
    }
    return Architecture("bert", "BERT and Nomic BERT, to embed and rerank", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("bert", "nomic-bert")


@hookimpl
def load_config(file: ModelFile) -> Config:
    eps = file.get("{arch}.attention.layer_norm_epsilon", float)
    config = Config.from_file(file, norm_eps=eps, encoder=True)
    if positions := file.tensors.get("position_embd.weight"):
        return replace(config, context=min(config.context, positions.shape[0]))
    return config


@hookimpl
def embed(model: Scope) -> Value:
    c = model.config
    x = ops.embed(model.tensor("embedding", (c.vocab, c.hidden)))
    if model.has("token_types"):
        types = model.tensor("token_types")
        if len(types.shape) == 2 and model.has("cls.output"):  # a document is of the second type
            end = model.file.get("tokenizer.ggml.eos_token_id", int, None)
            separator = model.file.get("tokenizer.ggml.seperator_token_id", int, end or 0)
            x = ops.add(x, ops.embed(types, ops.after(separator)))
        else:
            x = ops.add(x, types.rows(0, 1) if len(types.shape) == 2 else types)
    if model.file.architecture == "bert":
        x = ops.add(x, ops.embed(model.tensor("position_embd"), ops.position()))
    return model.layer_norm(x, "token_embd_norm")


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    if layer.file.architecture != "bert":
        return None
    return layer.linear(layer.attend(*layer.project_qkv(x)), "attn_output", x.width)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if layer.file.architecture != "bert":
        return None
    inner = ops.activate(layer.linear(x, "up", layer.config.ffn), "gelu")
    return layer.linear(inner, "down", x.width)


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    x = layer.layer_norm(ops.add(x, layer.attention(x)), "blk.{layer}.attn_output_norm")
    return layer.layer_norm(ops.add(x, layer.feed_forward(x)), "blk.{layer}.layer_output_norm")


@hookimpl
def reranker(x: Value, model: Scope) -> Reranker | None:
    if not model.has("cls.output"):
        return None
    if not model.has("cls"):
        raise ModelError(
            f"{model.file.path} lacks cls.weight, the pooler that llama.cpp's converter leaves "
            "out, so its scores would be wrong. Use the repo of its safetensors instead"
        )
    pooled = ops.activate(model.linear(x, "cls"), "tanh")
    return Reranker(model.linear(pooled, "cls.output", 1), "cls")
