"""The hooks. An implementation names only the arguments that it needs.

For one model the precedence is: the extensions that the user named, last first; the chosen
architecture; the ones that it extends; the core's plain decoder. The first to return something
other than None answers, except where a hook says that the answers are merged. With
`@hookimpl(wrapper=True)`, `result = yield` gives the winning answer, to change and return.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from nopal.files import ModelFile
    from nopal.graph.config import Config
    from nopal.graph.rope import Rope
    from nopal.graph.values import Value
    from nopal.hooks.conversion import Checkpoint, Conversion
    from nopal.hooks.drafting import DraftHead
    from nopal.hooks.heads import Reranker
    from nopal.hooks.scopes import Layer, Scope
    from nopal.hooks.towers import Tower, Vision
    from nopal.text import ChatTemplate, Dialect, Tokenizer

API_VERSION = 1
hookimpl = pluggy.HookimplMarker("nopal")
_first = pluggy.HookspecMarker("nopal")(firstresult=True)
_merged = pluggy.HookspecMarker("nopal")


@dataclass(frozen=True)
class Architecture:
    """Who a plugin is.

    `extends` names an architecture whose hooks answer wherever this one's do not. `aliases` maps
    short model names to `owner/repo` or `owner/repo:QUANT`.
    """

    name: str
    summary: str
    extends: str | None = field(default=None, kw_only=True)
    aliases: Mapping[str, str] = field(default_factory=dict, kw_only=True)


@_first
def architecture() -> Architecture:
    """Name the architecture. Extensions leave this out."""
    raise NotImplementedError


@_first
def claims(file: ModelFile) -> bool:
    """Whether this architecture runs the file. Each is asked by itself; nothing is inherited."""
    raise NotImplementedError


@_first
def load_config(file: ModelFile) -> Config:
    """The model's dimensions. The default is `Config.from_file(file)`."""
    raise NotImplementedError


@_merged
def tensor_names() -> Mapping[str, str]:
    """Map roles to GGUF names, without `.weight` or `.bias`. `{layer}` is the layer's index.

    The answers are merged. A role that nobody lists is its own GGUF name.
    """
    raise NotImplementedError


@_merged
def fused_weights(config: Config, file: ModelFile) -> Mapping[str, Mapping[str, range]]:
    """For each role whose tensor holds several, the rows of each role inside it.

    The answers are merged. The parts are views, so nothing is copied.
    """
    raise NotImplementedError


@_first
def rope(layer: Layer) -> Rope:
    """The layer's rotation. The default follows the file's keys, with NeoX pairs ("halves")."""
    raise NotImplementedError


@_first
def project_qkv(x: Value, layer: Layer) -> tuple[Value, Value, Value]:
    """Queries, keys and values, before RoPE, from the normalized input."""
    raise NotImplementedError


@_first
def attention(x: Value, layer: Layer) -> Value:
    """The branch that mixes tokens, from the normalized input to the output projection."""
    raise NotImplementedError


@_first
def feed_forward(x: Value, layer: Layer) -> Value:
    """The FFN branch, from the normalized input to the down projection."""
    raise NotImplementedError


@_first
def embed(model: Scope) -> Value:
    """The first layer's input."""
    raise NotImplementedError


@_first
def block(x: Value, layer: Layer) -> Value:
    """One whole layer: its norms, branches and residuals."""
    raise NotImplementedError


@_first
def logits(x: Value, model: Scope) -> Value:
    """The logits, from the last layer's output. For an encoder, the final hidden states."""
    raise NotImplementedError


@_first
def embedding_head(x: Value, model: Scope) -> Value:
    """A text's vector, from its pooled hidden state. The default applies `dense_2` onwards."""
    raise NotImplementedError


@_first
def reranker(x: Value, model: Scope) -> Reranker | None:
    """How a pair's pooled hidden state becomes a score, or None if the model is no reranker."""
    raise NotImplementedError


@_first
def draft_head(x: Value, head: Scope, model: Scope) -> DraftHead | None:
    """The network that guesses the token after this one, or None if `head` holds none.

    x is the model's final hidden state at the token before. `head` is the head's file, which may
    be the model's own.
    """
    raise NotImplementedError


@_first
def tower(vision: Vision, model: ModelFile) -> Tower | None:
    """How the file of `vision`, an mmproj, turns images into rows, or None if it is not ours.

    Every installed architecture is asked, since a tower often serves another family's model.
    """
    raise NotImplementedError


@_first
def tokenizer(file: ModelFile) -> Tokenizer:
    """The tokenizer. The default is built from the file's vocabulary."""
    raise NotImplementedError


@_first
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    """The chat format, with its end tokens. The default is the file's Jinja."""
    raise NotImplementedError


@_merged
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    """How a model with this Jinja template marks thoughts and calls, or None if it is not ours.

    Every installed architecture is asked, since a fine-tune often has another family's template.
    Each field comes from the first answer that gives it.
    """
    raise NotImplementedError


@_first
def convert(checkpoint: Checkpoint) -> Conversion | None:
    """How a Hugging Face checkpoint becomes a GGUF, or None if it is not this architecture's."""
    raise NotImplementedError


@_first
def convert_tower(checkpoint: Checkpoint) -> Conversion | None:
    """How a checkpoint's image tower becomes an mmproj, or None if it has none that is ours."""
    raise NotImplementedError


@_first
def adapter_layout(file: ModelFile) -> Conversion | None:
    """How a PEFT adapter's modules map to this file's tensors, if not by the usual names.

    Only the Conversion's `names` are read.
    """
    raise NotImplementedError
