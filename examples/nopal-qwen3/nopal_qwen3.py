"""Qwen2 is the plain decoder with QKV biases. Qwen3 normalizes each head of Q and K instead."""

from collections.abc import Generator, Iterator, Sequence

from nopal.plugin import Architecture, Layer, ModelFile, Value, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion
from nopal.plugin.text import ChatTemplate, Marker, Message, PreTokenizer, Tokenizer, ToolSyntax

QKV = tuple[Value, Value, Value]
WORDS = PreTokenizer(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    normalize="NFC",
)


@hookimpl
def architecture() -> Architecture:
    return Architecture("qwen3", "Qwen2, Qwen2.5 and Qwen3, without experts")


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("qwen2", "qwen3")


@hookimpl(wrapper=True)
def project_qkv(layer: Layer) -> Generator[None, QKV, QKV]:
    q, k, v = yield
    if layer.file.architecture != "qwen2":
        q = layer.norm(q, "blk.{layer}.attn_q_norm", layer.config.head_size)
        k = layer.norm(k, "blk.{layer}.attn_k_norm", layer.config.head_size)
    return q, k, v


@hookimpl
def tokenizer(file: ModelFile) -> Tokenizer | None:
    if file.get("tokenizer.ggml.pre", str, "qwen2") not in ("qwen2", "deepseek-r1-qwen"):
        return None
    return Tokenizer(file, pre_tokenizer=WORDS)


def chatml(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    for message in messages:
        yield from (Marker("<|im_start|>"), f"{message.role}\n{message.content}")
        yield from (Marker("<|im_end|>"), "\n")
    yield from (Marker("<|im_start|>"), "assistant\n")


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    # Releases differ in their default system text and their thinking, so the file's Jinja rules.
    source = str(file.metadata.get("tokenizer.chat_template", "")).strip()
    if not source:
        return ChatTemplate(tokenizer, chatml)
    syntax = None
    if "<tool_call>" in source and tokenizer.token_id("<tool_call>") is not None:
        syntax = ToolSyntax(tokenizer, marker="<tool_call>", end_marker="</tool_call>")
    return ChatTemplate.from_file(file, tokenizer, tool_syntax=syntax)


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type not in ("qwen2", "qwen3"):
        return None
    checkpoint.require("hidden_act", "silu")
    checkpoint.require("use_sliding_window", False)
    names = {
        "model.layers.{layer}.self_attn.q_norm": "blk.{layer}.attn_q_norm",
        "model.layers.{layer}.self_attn.k_norm": "blk.{layer}.attn_k_norm",
    }
    return Conversion(checkpoint.model_type, names=names, pre_tokenizer="qwen2")
