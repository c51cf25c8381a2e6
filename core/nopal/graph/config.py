"""The dimensions of a decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from nopal.checks import real, whole
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 20
MAX_HEADS = 1024
MAX_HEAD_SIZE = 512
MAX_CONTEXT = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the default hooks need to know. A plugin may subclass it to carry more."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    norm_eps: float
    window: int = 0  # keys that a query sees, itself included; 0 for all

    def __post_init__(self) -> None:
        whole("block_count", self.layers, 1, MAX_LAYERS)
        whole("embedding_length", self.hidden, 1, MAX_WIDTH)
        whole("feed_forward_length", self.ffn, 1, MAX_WIDTH)
        whole("head_count", self.heads, 1, MAX_HEADS)
        whole("head_count_kv", self.kv_heads, 1, MAX_HEADS)
        whole("the head size", self.head_size, 1, MAX_HEAD_SIZE)
        whole("the vocabulary size", self.vocab, 1, MAX_WIDTH)
        whole("context_length", self.context, 1, MAX_CONTEXT)
        whole("sliding_window", self.window, 0, 1 << 64)
        real("layer_norm_rms_epsilon", self.norm_eps, 0, 1)
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")

    @classmethod
    def from_file(cls, file: ModelFile, **changes: Any) -> Self:
        """Read the standard GGUF keys. `changes` replace fields, or fill those of a subclass."""
        hidden = file.get("{arch}.embedding_length", int)
        heads = file.get("{arch}.attention.head_count", int)
        readers: dict[str, Callable[[], Any]] = {
            "layers": lambda: file.get("{arch}.block_count", int),
            "hidden": lambda: hidden,
            "ffn": lambda: file.get("{arch}.feed_forward_length", int),
            "heads": lambda: heads,
            "kv_heads": lambda: file.get("{arch}.attention.head_count_kv", int, heads),
            "head_size": lambda: _head_size(file, hidden // max(heads, 1)),
            "vocab": lambda: _vocab_size(file),
            "context": lambda: min(file.get("{arch}.context_length", int), MAX_CONTEXT),
            "norm_eps": lambda: file.get("{arch}.attention.layer_norm_rms_epsilon", float),
            "window": lambda: file.get("{arch}.attention.sliding_window", int, 0),
        }
        fields: dict[str, Any] = {k: read() for k, read in readers.items() if k not in changes}
        try:
            return cls(**fields, **changes)
        except InputError as error:
            raise ModelError(f"{file.path}: {error}") from None


def _head_size(file: ModelFile, default: int) -> int:
    keys = file.get("{arch}.attention.key_length", int, default)
    values = file.get("{arch}.attention.value_length", int, keys)
    if values != keys:
        raise ModelError(f"{file.path}: key_length {keys} and value_length {values} must be equal")
    return keys


def _vocab_size(file: ModelFile) -> int:
    if tokens := file.get("tokenizer.ggml.tokens", tuple, ()):
        return len(tokens)
    return file.get("{arch}.vocab_size", int)
