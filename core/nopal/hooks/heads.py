"""What follows pooling: an embedder's dense layers, or a reranker's score."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from nopal.errors import ModelError, PluginError
from nopal.graph import ops, values
from nopal.graph.interpreter import evaluate
from nopal.graph.values import Floats, Value
from nopal.hooks.scopes import Scope
from nopal.hooks.specs import hookimpl

Pooling = Literal["mean", "cls", "last"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # GGUF numbers them from 1
RANK = 4  # the pooling_type of a reranker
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
    count = model.file.get("embedding.dense_layers", int, 0)
    if number < FIRST_DENSE + count or model.file.get(f"{{arch}}.dense_{number}_feat_in", int, 0):
        raise ModelError(f"{model.file.path} declares the layer dense_{number}, but lacks it")
    return x


@hookimpl
def reranker(x: Value, model: Scope) -> Reranker | None:
    """A decoder that answers yes or no. `cls.output` holds those rows of its output, or one."""
    if model.config.encoder or not model.has("cls.output"):
        return None
    both = model.linear(x, "cls.output")
    if both.width > 2:
        raise ModelError(f"{model.file.path} is a classifier of {both.width} labels, no reranker")
    if both.width == 1:
        return Reranker(both, "last")
    yes, no = ops.split(both, [1, 1])
    return Reranker(ops.add(yes, ops.scale(no, -1)), "last")


@values.node
class Pooled(Value):
    """A text's pooled hidden state: one row for the text, not for each token."""


class Head:
    """Runs the ops from `Pooled` to `output` in numpy. Beside a text's layers they cost little."""

    def __init__(self, output: Value) -> None:
        self.width = output.width
        self._order = values.ordered([output])
        for value in self._order:
            is_source = not value.inputs and not isinstance(value, Pooled | values.Constant)
            if is_source or value.mixes_tokens or isinstance(value, values.Rotate):
                raise PluginError(
                    f"what follows pooling sees no tokens, so it cannot use {value.describe()[0]}"
                )

    @cached_property
    def _matrices(self) -> dict[Value, tuple[Floats, Floats | int]]:
        plain = (v for v in self._order if isinstance(v, values.Linear) and not v.chosen)
        return {v: (v.weight.array(), v.bias.array() if v.bias else 0) for v in plain}

    def __call__(self, pooled: Floats) -> Floats:
        if not len(pooled):
            return np.empty((0, self.width), np.float32)
        rows: dict[Value, Floats] = {}
        for value in self._order:
            inputs = [rows[source] for source in value.inputs]
            if isinstance(value, Pooled):
                result = pooled
            elif value in self._matrices:  # a matrix product's bits would depend on the batch
                weight, bias = self._matrices[value]
                result = np.vecdot(inputs[0][:, None], weight) + bias
            else:
                result = evaluate(value, inputs, range(len(pooled)))
            rows[value] = np.ascontiguousarray(result, np.float32)
        return rows[self._order[-1]]
