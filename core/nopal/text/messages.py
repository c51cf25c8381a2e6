"""OpenAI-style messages and tools, checked and put into one shape.

The server's requests use pydantic. Here it would add a quarter to a small model's launch.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nopal.errors import InputError
from nopal.text.tokenizer import check_length, checked_text

MAX_MESSAGES = 65_536
MAX_JSON_DEPTH = 64
ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Where other APIs put what is not text. Any other unknown key is only a client's note.
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document|attachment)(s|_url|_data)?")

# Stands for an image in a message's text. No input can forge it: lone surrogates are refused.
IMAGE = re.compile("\ud804([0-9]{1,3})\ud804")

Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., ...}}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Message:
    """A turn as a chat format sees it. `role` is system, user, assistant or tool."""

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    reasoning: str = ""


class Images(Protocol):
    """What takes a conversation's images. `parts` has the text and the ids that each becomes."""

    marker: str  # what a template writes for one
    parts: list[list[str | list[int]]]

    def add(self, where: str, source: object) -> int: ...


class UnreadImages:
    """For checking a conversation before there is a model."""

    def __init__(self) -> None:
        self.marker, self.parts = "", list[list[str | list[int]]]()

    def add(self, where: str, source: object) -> int:
        return 0


def image_slot(number: int | str) -> str:
    return f"\ud804{number}\ud804"


def read_messages(messages: Any, images: Images | None = None) -> list[Message]:
    if not _list("messages", messages):
        raise InputError("messages is empty; give at least one")
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"there are {len(messages)} messages; the limit is {MAX_MESSAGES}")
    found, chars = [], 0
    unanswered: list[str] = []
    for index, given in enumerate(messages):
        message = _message(index, given, unanswered, images)
        chars += len(message.content) + len(message.name) + len(message.tool_call_id)
        chars += len(message.reasoning)
        chars += sum(len(c.name + c.id + to_json(c.arguments)) for c in message.tool_calls)
        check_length(f"the conversation up to messages[{index}]", chars)
        found.append(message)
    return found


def read_tools(tools: Any) -> list[Tool]:
    if tools is None:
        return []
    found: list[Tool] = plain_json("tools", list(_list("tools", tools)))
    names = set()
    for index, tool in enumerate(found):
        where = f"tools[{index}]"
        function = _function(where, tool)
        checked_text(f"{where}.function.description", function.get("description") or "")
        _dict(f"{where}.function.parameters", function.get("parameters") or {})
        if function["name"] in names:
            raise InputError(f"{where} repeats the name {function['name']!r}")
        names.add(function["name"])
        found[index] = {"type": "function", **tool}
    return found


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def plain_json(where: str, value: Any) -> Any:
    """A copy made of JSON's types alone, with valid text and bounded depth."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        copy = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be written as JSON: {error}") from error
    checked_text(where, text)
    level = [copy]
    for _ in range(MAX_JSON_DEPTH):
        nested = (
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        )
        if not (level := [item for items in nested for item in items]):
            return copy
    raise InputError(f"{where} is nested more than {MAX_JSON_DEPTH} deep, the limit")


def _message(index: int, message: Any, unanswered: list[str], images: Images | None) -> Message:
    """`unanswered` holds the ids of the last calls, last first, for results that name none."""
    where = f"messages[{index}]"
    role = _dict(where, message).get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"{where}.role must be one of {', '.join(ROLES)}, not {role!r:.80}")
    if message.get("function_call"):
        raise InputError(f"{where}.function_call is not supported; use tool_calls")
    for field, value in message.items():
        if isinstance(field, str) and _MEDIA.fullmatch(field) and not _is_empty(value):
            raise InputError(f"{where} has {field!r}; give text and images as parts of content")
    calls = tuple(
        _call(f"{where}.tool_calls[{n}]", call, f"call_{index}_{n}")
        for n, call in enumerate(_list(f"{where}.tool_calls", message.get("tool_calls") or ()))
    )
    if calls and role != "assistant":
        raise InputError(f"{where} has tool_calls, so its role must be assistant, not {role}")
    key = next((key for key in _REASONING if message.get(key)), None)
    reasoning = checked_text(f"{where}.{key}", message[key]) if key and role == "assistant" else ""
    refusal = message.get("refusal") if role == "assistant" else None
    if "content" not in message and not refusal and not calls and not reasoning:
        raise InputError(f"{where} has no content")
    answers, content = "", message.get("content")
    if role == "tool":
        next_call = unanswered.pop() if unanswered else ""
        answers = checked_text(f"{where}.tool_call_id", message.get("tool_call_id") or next_call)
        if not answers:
            raise InputError(f"{where} is a tool result with no tool_call_id and no call before it")
    elif calls:
        unanswered[:] = [call.id for call in reversed(calls)]
    return Message(
        "system" if role == "developer" else role,
        _content(f"{where}.content", refusal if content is None else content, images),
        calls,
        answers,
        checked_text(f"{where}.name", message.get("name") or ""),
        reasoning,
    )


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes | list | tuple | dict) and not value)


def _content(where: str, content: Any, images: Images | None) -> str:
    if not isinstance(content, list | tuple):
        return "" if content is None else checked_text(where, content)
    pieces, gap = [], ""
    for index, part in enumerate(content):
        at = f"{where}[{index}]"
        if (kind := _dict(at, part).get("type")) in ("image", "image_url") and images:
            pieces.append(image_slot(images.add(at, _image(at, part))))
            gap = ""
        elif kind not in ("text", "refusal"):
            known = "text and images are" if images else "text is"
            raise InputError(f"{at} has the type {kind!r:.80}; only {known} supported")
        elif text := checked_text(f"{at}.{kind}", part.get(kind)):
            pieces += gap, text
            gap = "\n\n"
    check_length(where, sum(map(len, pieces)))
    return "".join(pieces)


def _image(where: str, part: Mapping[str, Any]) -> object:
    """A string in OpenAI's part is never a path, since such parts are often passed on unread."""
    source = part.get(part["type"])
    source = source.get("url") if isinstance(source, Mapping) else source
    text = source if isinstance(source, str) else "data:"
    if text[:5].lower() != "data:" and (part["type"] == "image_url" or "://" in text[:10]):
        raise InputError(
            f"{where} is not a data: URL, and Nopal fetches nothing. In Python, a file is "
            '{"type": "image", "image": path}'
        )
    return source


def _call(where: str, call: Any, default_id: str) -> ToolCall:
    function = _function(where, call)
    id = checked_text(f"{where}.id", call.get("id") or default_id)
    where, arguments = f"{where}.function.arguments", function.get("arguments") or {}
    if isinstance(arguments, str):
        text = checked_text(where, arguments)
        try:
            arguments = json.loads(text.strip() or "{}")
        except (ValueError, RecursionError):
            arguments = text
        if not isinstance(arguments, dict):  # as from a call that was cut short
            arguments = {} if arguments is None else {"invalid_json": text}
    return ToolCall(function["name"], plain_json(where, dict(_dict(where, arguments))), id)


def _function(where: str, holder: Any) -> Mapping[str, Any]:
    if (kind := _dict(where, holder).get("type", "function")) != "function":
        raise InputError(f"{where}.type must be 'function', not {kind!r:.80}")
    function = _dict(f"{where}.function", holder.get("function"))
    if not checked_text(f"{where}.function.name", function.get("name")):
        raise InputError(f"{where}.function.name is empty")
    return function


def _dict(where: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a dict, not {type(value).__name__}")
    return value


def _list(where: str, value: Any) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise InputError(f"{where} must be a list of dicts, not {type(value).__name__}")
    return value
