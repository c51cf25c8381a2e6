"""Granite 3: Llama with four scales, and experts in some models."""

from collections.abc import Iterator, Sequence

from nopal.plugin import (
    Architecture,
    Config,
    Layer,
    ModelError,
    ModelFile,
    Rope,
    Value,
    hookimpl,
    ops,
)
from nopal.plugin.convert import Checkpoint, Conversion
from nopal.plugin.text import ChatTemplate, Marker, Message, Tokenizer


@hookimpl
def architecture() -> Architecture:
    return Architecture("granite", "Granite 3, with or without experts")


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("granite", "granitemoe")


@hookimpl
def load_config(file: ModelFile) -> Config:
    if (divisor := file.get("{arch}.logit_scale", float)) <= 0:
        raise ModelError(f"logit_scale must be positive, not {divisor}")
    return Config.from_file(
        file,
        scale_embedding=file.get("{arch}.embedding_scale", float, 1.0),
        scale_scores=file.get("{arch}.attention.scale", float, None),
        scale_branches=file.get("{arch}.residual_scale", float, 1.0),
        scale_logits=1 / divisor,
    )


@hookimpl
def rope(layer: Layer) -> Rope:
    return Rope.from_file(layer.file, layer.config.head_size, "adjacent")


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if not layer.has("router"):
        return None
    scores = layer.linear(x, "router")
    chosen = ops.top_k(scores, layer.file.get("{arch}.expert_used_count", int))
    return layer.experts(x, chosen, ops.softmax(ops.take(scores, chosen)))


def turns(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    for message in messages:
        yield from (Marker("<|start_of_role|>"), message.role, Marker("<|end_of_role|>"))
        yield from (message.content, Marker("<|end_of_text|>"), "\n")
    yield from (Marker("<|start_of_role|>"), "assistant", Marker("<|end_of_role|>"))


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate | None:
    # Releases differ in their default system text, so a file's own template rules.
    return None if "tokenizer.chat_template" in file.metadata else ChatTemplate(tokenizer, turns)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in ("granite", "granitemoe"):
        return None
    checkpoint.require("hidden_act", "silu")
    scales = {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    metadata = {f"{{arch}}.{key}": checkpoint.get(name, float, 1.0) for key, name in scales.items()}
    if checkpoint.model_type == "granite":
        return Conversion("granite", metadata=metadata, pairing="adjacent")
    metadata["{arch}.expert_count"] = checkpoint.get("num_local_experts", int)
    metadata["{arch}.expert_used_count"] = checkpoint.get("num_experts_per_tok", int)
    mixture = "model.layers.{layer}.block_sparse_moe."
    names = {
        mixture + "router.layer": "blk.{layer}.ffn_gate_inp",
        mixture + "input_linear": "blk.{layer}.ffn_gate_up_exps",
        mixture + "output_linear": "blk.{layer}.ffn_down_exps",
    }
    return Conversion("granitemoe", names=names, metadata=metadata, pairing="adjacent")
