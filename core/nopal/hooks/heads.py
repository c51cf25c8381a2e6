"""What follows pooling: an embedder's dense layers, or a reranker's score."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from nopal.errors import ModelError, PluginError
from nopal.graph import ops
from nopal.graph.values import Value
from nopal.hooks.scopes import Scope
from nopal.hooks.specs import hookimpl

Pooling = Literal["mean", "cls", "last"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # GGUF numbers them from 1
FIRST_DENSE = 2  # sentence-transformers' modules 0 and 1 are the model and its pooling


@dataclass(frozen=True)
class Reranker:
    """`logit` is one wide: the log-odds that the document answers the query.

    `template` has `{query}` and `{document}`, and may spell control tokens. Without one, the
    file's `tokenizer.chat_template.rerank` is used, or else BOS, query, SEP, document, EOS.
    """

    logit: Value
    pooling: Pooling
    template: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.logit, Value) or self.logit.width != 1:
            raise PluginError(f"a Reranker's logit is a Value that is one wide, not {self.logit!r}")
        if self.pooling not in POOLINGS:
            raise PluginError(f"a Reranker's pooling is one of {POOLINGS}, not {self.pooling!r}")
        if not isinstance(self.template, str | None):
            raise PluginError(f"a Reranker's template is a string, not {self.template!r:.80}")


@hookimpl
def embedding_head(x: Value, model: Scope) -> Value:
    """sentence-transformers' Dense modules."""
    number = FIRST_DENSE
    while model.has(f"dense_{number}"):
        x = model.linear(x, f"dense_{number}")
        key = f"{{arch}}.dense_{number}_activation"
        if (function := model.file.get(key, str, "identity")) == "tanh":
            x = ops.activate(x, "tanh")
        elif function != "identity":
            raise ModelError(f"{model.file.path}: dense_{number} has the activation {function!r}")
        number += 1
    declared = model.file.get(f"{{arch}}.dense_{number}_feat_in", int, 0)
    if declared:
        raise ModelError(f"{model.file.path} declares the layer dense_{number}, but lacks it")
    return x
