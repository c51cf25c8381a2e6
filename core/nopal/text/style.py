"""The options of a chat that change how its prompt is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from nopal.errors import InputError
from nopal.text.messages import plain_json

_OURS = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


@dataclass(frozen=True)
class Style:
    think: bool | None = None
    continuing: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # the template's variables

    @classmethod
    def check(cls, think: Any, template_options: Any, continue_final_message: Any) -> Self:
        for name, value in ("think", think), ("continue_final_message", continue_final_message):
            if value is not None and not isinstance(value, bool):
                raise InputError(f"{name} must be True or False, not {value!r:.80}")
        if not isinstance(template_options, Mapping | None):
            raise InputError(f"template_options must be a dict, not {template_options!r:.80}")
        options = plain_json("template_options", dict(template_options or {}))
        for name in _OURS:
            if name in options:
                raise InputError(f"template_options cannot set {name!r}, which the chat provides")
        asked = options.get("enable_thinking")
        if isinstance(asked, bool) and think is (not asked):
            raise InputError(f"think is {think}, but template_options has enable_thinking {asked}")
        think = asked if think is None and isinstance(asked, bool) else think
        return cls(think, bool(continue_final_message), options)
