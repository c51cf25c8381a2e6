"""Tool calls in a model's reply, and tools for a model that has no format for them."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from nopal.errors import InputError
from nopal.text.messages import Message, Tool, ToolCall, plain_json, to_json
from nopal.text.tokenizer import Marker, Tokenizer, checked_text

_DECIDING_TOKENS = 32
_OPENINGS = ('{"name":', '{"type":"function"')
_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class ToolSyntax:
    """How a family writes its calls: as JSON objects, each with a name and arguments.

    `marker` is the token that comes before the calls, and `end_marker` one that follows each.
    With `bare`, a reply that starts with such an object is a call even without the marker.
    `array` says that the calls are in a JSON array, and `arguments` is their arguments' key.
    With `id_length`, an id is exactly that many ASCII letters and digits.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        marker: str | None = None,
        end_marker: str | None = None,
        bare: bool = False,
        array: bool = False,
        arguments: str = "arguments",
        id_length: int | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._marker = tokenizer._marker_id(Marker(marker)) if marker else None
        self._end_marker = tokenizer._marker_id(Marker(end_marker)) if end_marker else None
        self._bare = bare or not marker
        self._array = array
        self._arguments = arguments
        self._id_length = id_length

    def is_call(self, ids: Sequence[int]) -> bool | None:
        """Whether a reply that starts with these ids is a call; None while it may become one."""
        text = ""
        for id in ids[:_DECIDING_TOKENS]:
            if id == self._marker and not text:
                return True
            text += "".join(self._tokenizer.piece(id).decode("latin-1").split())
        openings = _OPENINGS if self._bare else ()
        if text.startswith(openings):
            return True
        possible = not text or any(opening.startswith(text) for opening in openings)
        return None if possible and len(ids) < _DECIDING_TOKENS else False

    def parse(self, ids: Sequence[int], names: Collection[str] | None = None) -> list[ToolCall]:
        """The calls in a finished reply, or none if it is plain text or malformed.

        A call to a function outside `names` is malformed. The reply may stop right after the
        arguments, as a forced call does.
        """
        if not self.is_call(ids):
            return []
        text = self._tokenizer.decode(i for i in ids if i not in (self._marker, self._end_marker))
        for closing in ("", "}", "]", "}]"):
            try:
                calls = self._calls(_json_values(text.strip() + closing))
            except (ValueError, RecursionError):
                continue
            return calls if names is None or all(call.name in names for call in calls) else []
        return []

    def call_id(self, id: str | None = None) -> str:
        """An id that the family accepts: this one, one that it always maps to, or a new one."""
        if self._id_length is None:
            return id or f"call_{secrets.token_hex(12)}"
        if id and len(id) == self._id_length and id.isascii() and id.isalnum():
            return id
        seed = id.encode() if id else secrets.token_bytes()
        return hashlib.shake_128(seed).hexdigest(self._id_length)[: self._id_length]

    def open_call(self, name: str | None = None) -> list[int]:
        """The ids that start a call, up to where the JSON object of its arguments begins.

        Without a name they stop sooner, where the call's own object begins.
        """
        parts: list[str | Marker | list[int]] = []
        if self._marker is not None and not self._bare:
            parts.append(Marker(self._tokenizer.token(self._marker)))
        text = "[" if self._array else ""
        if name is not None:
            text += f'{{"name": {to_json(checked_text("the name", name))}, "{self._arguments}":'
        return self._tokenizer._ids([*parts, text] if parts else [[], text])

    def _calls(self, values: list[Any]) -> list[ToolCall]:
        calls: dict[str, ToolCall] = {}
        for call in (c for value in values for c in (value if type(value) is list else [value])):
            if not isinstance(call, dict):
                raise InputError("a call is a JSON object")
            arguments = call.get(self._arguments, call.get("arguments", call.get("parameters")))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if not checked_text("name", call.get("name")) or not isinstance(arguments, dict):
                raise InputError("a call has a name and arguments")
            id = self.call_id(checked_text("id", call["id"]) if "id" in call else None)
            id = self.call_id() if id in calls else id
            calls[id] = ToolCall(call["name"], plain_json("arguments", arguments), id)
        return list(calls.values())


def _json_values(text: str) -> list[Any]:
    values, at, decoder = [], 0, json.JSONDecoder()
    while at < len(text):
        value, at = decoder.raw_decode(text, at)
        values.append(value)
        at = gap.end() if (gap := _BETWEEN_CALLS.match(text, at)) else at
    return values


def with_valid_ids(messages: Sequence[Message], syntax: ToolSyntax) -> list[Message]:
    return [
        replace(
            message,
            tool_calls=tuple(replace(c, id=syntax.call_id(c.id)) for c in message.tool_calls),
            tool_call_id=message.tool_call_id and syntax.call_id(message.tool_call_id),
        )
        for message in messages
    ]


def as_plain_turns(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation with its tools in the system text, and calls and results as text."""
    turns: list[tuple[Message, list[str]]] = []
    names: dict[str, str] = {}
    after_result = False
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        texts = [message.content]
        texts += (to_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
        if message.role == "tool":
            name = names.get(message.tool_call_id, message.name or "the function")
            texts = [f"Result of {name}: {message.content}"]
        if after_result and message.role in ("tool", "user"):  # many formats insist on taking turns
            turns[-1][1].extend(texts)
        elif message.role == "tool":
            turns.append((Message("user", ""), texts))
        else:
            turns.append((replace(message, tool_calls=()), texts))
        after_result = message.role == "tool"
    if tools:
        if turns[0][0].role != "system":
            turns.insert(0, (Message("system", ""), []))
        turns[0][1].append(
            "You can call these functions:\n"
            + "".join(f"{to_json(tool['function'])}\n" for tool in tools)
            + 'To call one, reply with JSON alone: {"name": "its name", "arguments": {...}}'
        )
    return [replace(turn, content="\n\n".join(filter(None, texts))) for turn, texts in turns]
