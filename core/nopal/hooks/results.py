"""What each hook may return."""

from collections.abc import Callable, Mapping
from typing import Any

from nopal.errors import PluginError
from nopal.graph.config import Config
from nopal.graph.rope import Rope
from nopal.graph.values import Value
from nopal.hooks.conversion import Conversion
from nopal.hooks.drafting import DraftHead
from nopal.hooks.heads import Reranker
from nopal.hooks.specs import Architecture
from nopal.hooks.towers import Tower
from nopal.text import ChatTemplate, Dialect, Tokenizer

Test = Callable[[Any], bool]


def _mapping(fits: Test) -> Test:
    return lambda value: (
        isinstance(value, Mapping)
        and all(isinstance(key, str) and fits(item) for key, item in value.items())
    )


def _is(kind: type) -> tuple[str, Test]:
    return f"a {kind.__name__}", lambda result: isinstance(result, kind)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_identity(result: Any) -> bool:
    return (
        isinstance(result, Architecture)
        and _is_name(result.name)
        and isinstance(result.summary, str)
        and isinstance(result.extends, str | None)
        and _mapping(_is_name)(result.aliases)
    )


def _is_rows(rows: Any) -> bool:
    return type(rows) is range and rows.step == 1 and 0 <= rows.start < rows.stop


def _is_three_values(result: Any) -> bool:
    return type(result) is tuple and len(result) == 3 and all(isinstance(x, Value) for x in result)


RESULTS: dict[str, tuple[str, Test]] = {
    "architecture": ("an Architecture made of strings", _is_identity),
    "claims": _is(bool),
    "load_config": _is(Config),
    "tensor_names": ("a dict of role to name", _mapping(_is_name)),
    "fused_weights": ("a dict of role to a dict of role to range", _mapping(_mapping(_is_rows))),
    "rope": _is(Rope),
    "project_qkv": ("a tuple of three Values", _is_three_values),
    **dict.fromkeys(("attention", "feed_forward", "embed", "block", "logits"), _is(Value)),
    "embedding_head": _is(Value),
    "reranker": _is(Reranker),
    "draft_head": _is(DraftHead),
    "tower": _is(Tower),
    "tokenizer": _is(Tokenizer),
    "chat_template": _is(ChatTemplate),
    "dialect": _is(Dialect),
    **dict.fromkeys(("convert", "convert_tower", "adapter_layout"), _is(Conversion)),
}


def check_result(hook: str, result: Any, config: Config | None) -> None:
    """Refuse a result of the wrong type, or one whose shape does not fit the config."""
    wanted, fits = RESULTS[hook]
    if not fits(result):
        found = "None" if result is None else f"the {type(result).__name__} {result!r:.80}"
        raise PluginError(f"it returned {found}; expected {wanted}")
    if config is None or hook == "embedding_head":
        return
    head = config.head_size
    if isinstance(result, Value):
        width = config.vocab if hook == "logits" and not config.encoder else config.hidden
        width *= config.streams if hook in ("embed", "block") else 1
        if result.width != width:
            raise PluginError(f"it returned a value {result.width} wide; expected {width}")
    elif hook == "rope" and result.width > head:
        raise PluginError(f"its RoPE rotates {result.width} values, but a head has only {head}")
    elif hook == "project_qkv":
        q, k, v = (value.width for value in result)
        if k != v or k % head or q % k:
            raise PluginError(
                f"it returned values {q}, {k} and {v} wide; expected keys and values of one "
                f"width, in heads of {head}, and queries a multiple of that"
            )
