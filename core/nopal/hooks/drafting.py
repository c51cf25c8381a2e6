"""Networks that guess tokens: a model's draft head, and the cheap output of any guess."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nopal.errors import ModelError
from nopal.graph import ops, values
from nopal.graph.values import Value
from nopal.hooks.scopes import Scope

_PANEL = 32  # NP_PANEL in api.h
_FEWEST_PANELS = 512
_SHARE = 8  # a shortlist has an eighth of a large vocabulary


@dataclass(frozen=True)
class DraftHead:
    """A guess's `logits`, and the `state` that takes the model's place for the guess after it."""

    logits: Value
    state: Value


@dataclass(frozen=True)
class Drafting:
    """A draft head, as the engine runs it.

    `stores` has, for each of its own attentions, an op for the model's program. That op fills the
    head's cache from true hidden states, so the cache is right for every token that the model has
    evaluated, and is shared and saved with the model's.
    """

    logits: Value
    state: Value
    stores: Mapping[values.Attend, values.Store]


def build_drafting(logits: Value, hidden: Value, model: Scope, head: Scope) -> Drafting | None:
    def describe(x: Value) -> DraftHead | None:
        head.shared.clear()
        answer: DraftHead | None = head._build.call("draft_head", x=x, head=head, model=model)
        return answer

    given = values.Given((ops.constant([0] * hidden.width),), hidden.width, 0)
    if (guess := describe(given)) is None:
        return None
    if (guess.logits.width, guess.state.width) != (logits.width, hidden.width):
        raise ModelError(
            f"the draft head in {head.file.path} gives {guess.logits.width} logits and a state of "
            f"{guess.state.width}, but the model has {logits.width} and {hidden.width}"
        )
    known = set(values.ordered([logits]))
    _check(guess, known)
    stores = {}
    if attentions := _attentions(guess, known):
        trained = describe(ops.conv(hidden, [1, 0])) or guess  # on the token before's state
        for own, same in zip(attentions, _attentions(trained, known), strict=True):
            cached = same.keys_and_values
            changes = {"inputs": (cached[0], *cached), "width": same.kv_heads * same.value_size}
            stores[own] = values.Store(**_settings(same, sinks=None, **changes))
    return Drafting(shortlisted(guess.logits), guess.state, stores)


def shortlisted(logits: Value) -> Value:
    """The logits of only some tokens, if a product makes them and the vocabulary is large."""
    if isinstance(logits, values.Scale | values.Activate):
        inner = shortlisted(logits.inputs[0])
        return replace(logits, inputs=(inner,), width=inner.width)
    width = _PANEL * max(_FEWEST_PANELS, logits.width // _PANEL // _SHARE)
    if not isinstance(logits, values.Linear) or logits.chosen or 2 * width > logits.width:
        return logits
    return values.Shortlist(**_settings(logits, width=width))


def _settings(value: Value, **changes: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)} | changes


def _attentions(head: DraftHead, known: set[Value]) -> list[values.Attend]:
    """Those that have caches of their own."""
    graph = values.ordered([head.logits, head.state], known)
    return [value for value in graph if isinstance(value, values.Attend) and not value.source]


def _check(head: DraftHead, known: set[Value]) -> None:
    for value in values.ordered([head.logits, head.state], known):
        if not known.isdisjoint(value.inputs):
            raise ModelError("a draft head may use the model's values only through ops.reattend")
        if value.mixes_tokens and not (isinstance(value, values.Attend) and value.causal):
            raise ModelError(f"a draft head cannot use the op {value.describe()[0]}")
