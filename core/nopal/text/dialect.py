"""A family's way of talking, as one value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, Self

from nopal.errors import PluginError
from nopal.text.messages import plain_json
from nopal.text.thoughts import ThoughtSyntax
from nopal.text.tools import ToolSyntax

Json = dict[str, Any]
Reshape = Callable[[list[Json], list[Json]], None]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a model marks its thoughts and calls, and what its template needs.

    The first of `calls` is the one that is written and forced, and all are read. `think_on` and
    `think_off` are the template's variables for `think=True` and `think=False`, beside
    `enable_thinking`. `reshape(messages, tools)` edits copies of both before the template gets
    them. `end_tokens` are more spellings that end a reply.
    """

    thoughts: ThoughtSyntax | None = None
    calls: Sequence[ToolSyntax] = ()
    think_on: Mapping[str, Any] = field(default_factory=dict)
    think_off: Mapping[str, Any] = field(default_factory=dict)
    reshape: Reshape | None = None
    end_tokens: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.thoughts, ThoughtSyntax | None):
            raise PluginError("a Dialect's thoughts must be a ThoughtSyntax")
        for name, kind in ("calls", ToolSyntax), ("end_tokens", str):
            given = getattr(self, name)
            if not isinstance(given, list | tuple) or not all(isinstance(x, kind) for x in given):
                raise PluginError(f"a Dialect's {name} must be a list of {kind.__name__}")
            object.__setattr__(self, name, tuple(given))
        for name in "think_on", "think_off":
            variables = plain_json(name, dict(getattr(self, name)))
            object.__setattr__(self, name, MappingProxyType(variables))

    @classmethod
    def _merged(cls, dialects: Iterable[Self]) -> Self:
        """Each field from the first that gives it: a template may mix two families' ways."""
        given: dict[str, Any] = {}
        for dialect in dialects:
            said = {f.name: value for f in fields(cls) if (value := getattr(dialect, f.name))}
            given = said | given
        return cls(**given)
