"""The other ways in which models write calls, and which of them a template shows."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from nopal.text.literals import read_json, read_pairs, read_value, skip
from nopal.text.messages import ToolCall, to_json
from nopal.text.tokenizer import Tokenizer
from nopal.text.tools import Found, Functions, Layout, ToolSyntax

_NAME = r"\s*(?P<name>[^\s<>(){}\[\]\ud800-\udfff]+)\s*"


class _Headed(ToolSyntax):
    """A head that holds the name, then the arguments, then a tail."""

    _heading: re.Pattern[str]
    _tail = re.compile("")

    def _pattern(self, *spellings: str) -> list[str]:
        return [re.escape(self._mark(spelling)) for spelling in spellings]

    def _read(self, text: str, at: int, functions: Functions) -> Found:
        if not (head := self._heading.match(text, at)):
            return super()._read(text, at, functions)  # models fall back on JSON
        arguments, end = self._body(text, head.end(), functions.get(head["name"], {}))
        tail = self._tail.match(text, end)
        return [(head["name"], arguments, head.groupdict().get("id"))], tail.end() if tail else end

    def _body(self, text: str, at: int, function: Mapping[str, Any]) -> tuple[Any, int]:
        if text.startswith("{", skip(text, at)):
            return read_json(text, at)
        if text[at:].strip() and not text.startswith(self._openings, at):
            raise ValueError("the arguments are not an object")
        return {}, at


class NameFirst(_Headed):
    """[TOOL_CALLS]name[CALL_ID]id[ARGS]{...}, where the id is optional."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, marker="[TOOL_CALLS]", id_length=9)
        start, id, arguments = self._pattern("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
        self._heading = re.compile(rf"{start}{_NAME}(?:{id}\s*(?P<id>\w*)\s*)?{arguments}")
        (opening,) = self._openings
        self._layout = Layout(opening, "", self._mark("[ARGS]"), "", opening, "")


class Fenced(_Headed):
    """A name and a fenced block of JSON between full-width markers. Templates with these list no
    tools, so the model is asked for bare JSON, and may answer either way."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        words = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
        spellings = [f"<\uff5ctool▁{word}\uff5c>" for word in words]
        self._openings = tuple(map(self._mark, spellings[:2]))
        first, begin, sep, end, last = self._pattern(*spellings)
        self._heading = re.compile(
            rf"(?:{first}\s*)?{begin}(?:\s*function\s*{sep})?{_NAME}(?:{sep}|```(?:json)?)"
        )
        self._tail = re.compile(rf"(?:\s*```)?(?:\s*{end})?(?:\s*{last})?")


class Addressed(_Headed):
    """A message whose header says to=functions.name. It ends the reply."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, marker="to=functions.")
        (end,) = self._pattern("<|message|>")
        self._heading = re.compile(rf"to=functions\.{_NAME}.{{0,80}}?{end}")
        start = self._mark("<|channel|>commentary to=functions.")
        self._layout = Layout(start, "", self._mark(" <|constrain|>json<|message|>"), "", "", "")


class Braced(_Headed):
    """<|tool_call>call:name{key:value}<tool_call|>, with a marker for quotes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, marker="<|tool_call>", end_marker="<tool_call|>")
        (opening,), end = self._openings, self._end
        self._quote = self._mark('<|"|>')
        self._heading = re.compile(rf"{re.escape(opening)}\s*call:{_NAME}(?=\{{)")
        self._tail = re.compile(rf"\s*{re.escape(end)}")
        self._layout = Layout(opening, "call:", "", "", end + opening, end)

    def _body(self, text: str, at: int, function: Mapping[str, Any]) -> tuple[Any, int]:
        return read_value(text, at, self._quote)


class Tagged(_Headed):
    """<tool_call><function=name><parameter=key>value</parameter></function></tool_call>."""

    _PARAMETER = re.compile(
        r"\s*<parameter=([^>]+)>\n?(.*?)\n?(?:</parameter>|(?=\n<parameter=|\n</function>))", re.S
    )

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, marker="<tool_call>", end_marker="</tool_call>")
        (opening,), end = self._openings, self._end
        self._openings = opening, "<function="  # models often leave out the first
        self._heading = re.compile(rf"(?:{re.escape(opening)}\s*)?<function={_NAME}>")
        self._tail = re.compile(rf"(?:\s*</function>)?(?:\s*{re.escape(end)})?")
        start, end = opening + "\n", "\n" + end
        self._layout = Layout(start, "<function=", ">\n", "\n</function>", f"{end}\n{start}", end)

    def _body(self, text: str, at: int, function: Mapping[str, Any]) -> tuple[Any, int]:
        if text.startswith("{", skip(text, at)):
            return read_json(text, at)
        schema, arguments = function.get("parameters") or {}, {}
        listed = schema.get("properties")
        while found := self._PARAMETER.match(text, at):
            key, at = found[1].strip(), found.end()
            kinds = _types(listed.get(key) if isinstance(listed, dict) else None, schema)
            arguments[key] = _typed(found[2], kinds)
        if not text.startswith("</function>", skip(text, at)):
            raise ValueError("the function is not closed")
        return arguments, at


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema names, through its alternatives and references."""
    kinds: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(node := waiting.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        kinds.update(map(str, _listed(node.get("type"))))
        if any(isinstance(v, str) for v in (*_listed(node.get("enum")), node.get("const"))):
            kinds.add("string")
        waiting += (each for key in ("anyOf", "oneOf", "allOf") for each in _listed(node.get(key)))
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            _, group, name = node["$ref"].split("/")
            waiting.append(root[group][name])
    return kinds


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _typed(text: str, kinds: set[str]) -> Any:
    """Strings have no quotes here, so only the schema tells "12" from 12."""
    if "string" in kinds:
        return None if "null" in kinds and text in ("null", "None") else text
    with suppress(ValueError):
        value, end = read_value(text, 0)
        if not text[end:].strip():
            return value
    return text


class Pythonic(ToolSyntax):
    """<|tool_call_start|>[name(key=value), ...]<|tool_call_end|>."""

    _CALL = re.compile(rf"{_NAME}\(\s*(\*\*)?")
    _GAP = re.compile(r"[\s,)]*")

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, marker="<|tool_call_start|>", end_marker="<|tool_call_end|>")
        self._layout = Layout(self._openings[0] + "[", "", "(**", ")", ", ", "]" + self._end)

    def _write(self, calls: Sequence[ToolCall]) -> str:
        def written(call: ToolCall) -> str:
            pairs = (f"{key}={to_json(value)}" for key, value in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return self._layout.start + ", ".join(map(written, calls)) + self._layout.end

    def _read(self, text: str, at: int, functions: Functions) -> Found:
        end = skip(text, at + len(self._openings[0]))
        end += text.startswith("[", end)
        calls: list[tuple[Any, Any, Any]] = []
        while not text.startswith(self._end, end) and (head := self._CALL.match(text, end)):
            start = head.end()
            arguments, end = (
                read_json(text, start) if head[2] else read_pairs(text, start, "=", ")")
            )
            calls.append((head["name"], arguments, None))
            end = gap.end() if (gap := self._GAP.match(text, end)) else end
        if not calls:
            return super()._read(text, at, functions)
        tail = re.compile(rf"\]?(?:\s*{re.escape(self._end)})?").match(text, end)
        return calls, tail.end() if tail else end


def detect_calls(tokenizer: Tokenizer, source: str) -> ToolSyntax | None:
    """The syntax that a template's text shows, if the template also lists the tools."""

    def has(*texts: str) -> bool:
        return all(text in source for text in texts)

    if has("<\uff5ctool▁call▁begin\uff5c>"):
        return Fenced(tokenizer)
    if not re.search(r"\btools\b", source):
        return None
    if has("<|channel|>", "functions."):
        return Addressed(tokenizer)
    if has("<|tool_call>"):
        return Braced(tokenizer)
    if has("<function=", "<parameter="):
        return Tagged(tokenizer)
    if has("<tool_call>") and not has("<arg_key>"):
        return ToolSyntax(tokenizer, marker="<tool_call>", end_marker="</tool_call>")
    if has("[TOOL_CALLS]", "[ARGS]"):
        return NameFirst(tokenizer)
    if has("[TOOL_CALLS]"):
        return ToolSyntax(tokenizer, marker="[TOOL_CALLS]", array=True, id_length=9)
    if has("<|tool_call_start|>") or has("List of tools:"):
        return Pythonic(tokenizer)
    if has("ipython", '"parameters"'):
        return ToolSyntax(tokenizer, marker="<|python_tag|>", bare=True, arguments="parameters")
    return None
