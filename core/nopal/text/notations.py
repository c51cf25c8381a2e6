"""The ways of writing a call's arguments, other than as one JSON object."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nopal.errors import PluginError
from nopal.text.messages import to_json

_FIELD = re.compile(r"\{(name|arguments|key|value|index|any)\}")


@dataclass(frozen=True)
class Pattern:
    """A text with fields, cut at the one that holds the arguments or a value.

    `head` has text and the names of fields in turn, starting and ending with text.
    """

    head: tuple[str, ...]
    tail: str

    @classmethod
    def of(cls, text: str, label: str, body: str) -> "Pattern":
        parts = _FIELD.split(text)
        fields = [field for field in parts[1::2] if field not in ("index", "any")]
        if fields != [label, body] or parts[-2] != body:
            raise PluginError(f"{text!r} must have {{{label}}}, and {{{body}}} as its last field")
        for field, after in zip(parts[1:-2:2], parts[2::2], strict=False):
            if field != "name" and not after.strip():
                raise PluginError(f"in {text!r}, some text must follow {{{field}}}")
        return cls(tuple(parts[:-2]), parts[-1])

    def filled(self, **fields: str) -> str:
        """The head, as it is written."""
        return "".join(fields.get(part, "") if n % 2 else part for n, part in enumerate(self.head))


@dataclass(frozen=True)
class Literals:
    """Arguments between `brackets`, each a bare key, `assign` and a literal: `(a=1, b="x")`.

    With `quote`, a string has that marker on both sides and no escapes, and objects within have
    bare keys too. `sort` says that keys come in alphabetical order.
    """

    brackets: str = "()"
    _: KW_ONLY
    assign: str = "="
    separator: str = ", "
    quote: str = ""
    sort: bool = False

    def __post_init__(self) -> None:
        if len(self.brackets) != 2 or self.assign.strip() not in ("=", ":"):
            raise PluginError('Literals needs two brackets, and "=" or ":" to assign')
        if self.separator.strip() != ",":
            raise PluginError("the separator of Literals is a comma, with or without a space")

    def _write(self, arguments: Mapping[str, Any]) -> str:
        return self._pairs(arguments, self.assign).join(self.brackets)

    def _pairs(self, pairs: Mapping[str, Any], assign: str) -> str:
        keys = sorted(pairs) if self.sort else pairs
        return self.separator.join(key + assign + self._value(pairs[key]) for key in keys)

    def _value(self, value: Any) -> str:
        if not self.quote:
            return repr(value) if isinstance(value, bool | None) else to_json(value)
        if isinstance(value, dict):
            return self._pairs(value, ":").join("{}")
        if isinstance(value, list):
            return self.separator.join(map(self._value, value)).join("[]")
        return self.quote + value + self.quote if isinstance(value, str) else to_json(value)


@dataclass(frozen=True)
class Tags:
    """Each argument as `pattern`, which has `{key}` and `{value}`. A string has no quotes, so the
    tool's schema tells "12" from 12. `typed` is the pattern for other values, if they have one."""

    pattern: str
    typed: str = ""

    def __post_init__(self) -> None:
        if not all(pattern.tail for pattern in self._patterns):
            raise PluginError("in the pattern of Tags, some text must follow {value}")

    @property
    def _patterns(self) -> tuple[Pattern, Pattern]:
        """For a string, and for any other value."""
        text, typed = self.pattern, self.typed or self.pattern
        return Pattern.of(text, "key", "value"), Pattern.of(typed, "key", "value")

    def _write(self, arguments: Mapping[str, Any]) -> str:
        text, typed = self._patterns
        return "".join(
            text.filled(key=key) + value + text.tail
            if isinstance(value, str)
            else typed.filled(key=key) + to_json(value) + typed.tail
            for key, value in arguments.items()
        )
