"""The dimensions of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np

from nopal.checks import real, whole
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 20
MAX_HEADS = 1024
MAX_HEAD_SIZE = 1024  # NP_HEAD_SIZE in api.h
MAX_CONTEXT = 1 << 24
MAX_EXPERTS = 1024

Activation = Literal[
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    "tanh",
    "sigmoid",
    "softplus",
    "exp",
    "log",
    "floor",
    "abs",
    "sign",
    "sqrt",
]
_MAY_VARY = {
    "ffn": "{arch}.feed_forward_length",
    "heads": "{arch}.attention.head_count",
    "kv_heads": "{arch}.attention.head_count_kv",
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the default hooks need to know. A plugin may subclass it to carry more.

    `per_layer` gives, for any field, a value for each layer. `layer.config` has those in place.
    """

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int  # 0 in a layer without attention
    head_size: int
    vocab: int
    context: int
    norm_eps: float
    window: int = 0  # keys that a query sees, itself included; 0 for all
    encoder: bool = False  # attention looks both ways, and the output is hidden states
    images_both_ways: bool = False  # an image's tokens see its later ones too
    streams: int = 1  # rows of `hidden` that pass from layer to layer, side by side
    gate_function: Activation = "silu"
    scale_embedding: float = 1.0
    scale_scores: float | None = None  # None for head_size ** -0.5
    scale_branches: float = 1.0  # of what attention and the FFN add to the residual
    scale_logits: float = 1.0
    cap_scores: float = 0.0  # squeezes them to cap * tanh(score / cap); 0 for no cap
    cap_logits: float = 0.0
    per_layer: Mapping[str, Sequence[Any]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        whole("block_count", self.layers, 1, MAX_LAYERS)
        whole("embedding_length", self.hidden, 1, MAX_WIDTH)
        whole("the number of streams", self.streams, 1, MAX_WIDTH // self.hidden)
        whole("feed_forward_length", self.ffn, 1, MAX_WIDTH)
        whole("head_count", self.heads, 1, MAX_HEADS)
        whole("head_count_kv", self.kv_heads, int("kv_heads" not in self.per_layer), MAX_HEADS)
        whole("the head size", self.head_size, 1, MAX_HEAD_SIZE)
        whole("the vocabulary size", self.vocab, 1, MAX_WIDTH)
        whole("context_length", self.context, 1, MAX_CONTEXT)
        whole("sliding_window", self.window, 0, 1 << 64)
        real("layer_norm_rms_epsilon", self.norm_eps, 0, 1)
        real("the cap of the logits", self.cap_logits, 0)
        if self.kv_heads and self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        for name, column in self.per_layer.items():
            if name not in {f.name for f in fields(self)} - {"layers", "per_layer"}:
                raise InputError(f"per_layer names {name!r}, which is not a field that can vary")
            if len(column) < self.layers:
                raise InputError(f"{name} has {len(column)} values for {self.layers} layers")

    def for_layer(self, index: int) -> Self:
        """The config with one layer's own values in place."""
        own = {name: column[index] for name, column in self.per_layer.items()}
        try:
            return replace(self, **own) if own else self
        except InputError as error:
            raise ModelError(f"layer {index}: {error}") from None

    @classmethod
    def from_file(cls, file: ModelFile, **changes: Any) -> Self:
        """Read the standard GGUF keys. `changes` replace fields, or fill those of a subclass.

        A size that the file lists by layer goes to `per_layer`, and its field holds the largest.
        """
        per_layer = {}

        def size(name: str, *default: int) -> int:
            key = _MAY_VARY[name].replace("{arch}", file.architecture)
            listed = file.metadata.get(key)
            if not (isinstance(listed, np.ndarray) and listed.dtype.kind in "iu" and listed.size):
                return file.get(key, int, *default)
            if name not in changes:
                per_layer[name] = tuple(listed[:MAX_LAYERS].tolist())
            return int(listed.max())

        hidden, heads = file.get("{arch}.embedding_length", int), size("heads")
        readers: dict[str, Callable[[], Any]] = {
            "layers": lambda: file.get("{arch}.block_count", int),
            "hidden": lambda: hidden,
            "ffn": lambda: size("ffn"),
            "heads": lambda: heads,
            "kv_heads": lambda: size("kv_heads", heads),
            "head_size": lambda: _head_size(file, hidden // max(heads, 1)),
            "vocab": lambda: _vocab_size(file),
            "context": lambda: min(file.get("{arch}.context_length", int), MAX_CONTEXT),
            "norm_eps": lambda: file.get("{arch}.attention.layer_norm_rms_epsilon", float),
            "window": lambda: file.get("{arch}.attention.sliding_window", int, 0),
        }
        found: dict[str, Any] = {k: read() for k, read in readers.items() if k not in changes}
        changes["per_layer"] = {**per_layer, **changes.get("per_layer", {})}
        try:
            return cls(**found, **changes)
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
