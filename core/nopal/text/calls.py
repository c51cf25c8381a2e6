"""Read tool calls as their syntax describes them, and give their arguments as JSON."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from nopal.text import marks
from nopal.text.cursor import Cursor, MalformedError, Reading
from nopal.text.events import Event, Kind
from nopal.text.literals import LiteralReader, parse_value, read_value
from nopal.text.messages import plain_json, to_json
from nopal.text.notations import Literals, Pattern, Tags
from nopal.text.parameters import argument_types, type_of
from nopal.text.tools import Functions, ToolSyntax

BETWEEN_CALLS = re.compile(r"[\s;,]*")
_NAME = re.compile(r"[\w.-]*")
_FIELD_CHARACTERS = 128


class CallReader:
    def __init__(
        self, cursor: Cursor, syntaxes: Sequence[ToolSyntax], functions: Functions
    ) -> None:
        self.begun = False  # whether what is being read can only be a call
        self.broken = 0  # how far into the reply a call got that was opened and never closed
        self._cursor, self._syntaxes, self._functions = cursor, syntaxes, functions
        self._names = sorted(functions, key=len, reverse=True)
        self._spell = partial(marks.spelt, syntaxes[0].tokenizer)
        self._events: list[Event] = []
        self._arguments: list[str] | None = None  # of the call that is open

    def read(self, events: list[Event]) -> Reading[bool]:
        """The calls that start here, in any of the syntaxes. If there are none, nothing is passed.

        What is malformed, or calls a function that was not offered, is left to be read as text.
        """
        self._events, found = events, False
        for syntax in self._syntaxes:
            if self._cursor.offset + self._cursor.at >= self.broken and not found:
                read = self._objects if syntax.call is None else self._patterned
                found = yield from self._attempt(read(syntax))
        self.begun = False
        return found

    def _attempt(self, reading: Reading[None]) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.at
        try:
            yield from reading
        except (ValueError, RecursionError):
            if self._arguments is not None:
                self.broken, self._arguments = cursor.offset + cursor.at, None
            cursor.at = start
            return False
        return True

    def _open(self, name: str) -> None:
        self._arguments = []
        self._events.append((Kind.CALL_OPENED, name, 0))

    def _emit(self, text: str) -> None:
        if text and self._arguments is not None:
            self._arguments.append(text)
            self._events.append((Kind.ARGUMENTS, text, 0))

    def _close(self) -> None:
        plain_json("arguments", json.loads("".join(self._arguments or ())))
        self._arguments = None
        self._events.append((Kind.CALL_CLOSED, "", 0))

    def _literals(self, quote: str = "") -> LiteralReader:
        return LiteralReader(self._cursor, self._emit, self._spell, quote)

    def _others(self, read: Callable[[], Reading[None]], separator: str = "") -> Reading[None]:
        def another() -> Reading[None]:
            yield from self._cursor.take(separator)
            yield from self._cursor.run(BETWEEN_CALLS)
            yield from read()

        while (yield from self._attempt(another())):
            pass

    # Calls that are JSON objects.

    def _objects(self, syntax: ToolSyntax) -> Reading[None]:
        cursor, layout = self._cursor, syntax._layout
        marked = bool(layout.marker) and (yield from cursor.take(layout.marker))
        if not (marked or syntax.bare):
            raise MalformedError
        self.begun |= marked
        fenced = (yield from cursor.take("```json")) or (yield from cursor.take("```"))
        listed = yield from cursor.take("[")
        yield from self._object(syntax, marked)
        yield from self._others(partial(self._object, syntax, marked and listed))
        for closing in "]" * listed, "```" * fenced, layout.end_marker:
            yield from cursor.skip(closing)

    def _object(self, syntax: ToolSyntax, marked: bool) -> Reading[None]:
        """Without a marker other JSON is text, so the name or the type must come first."""
        cursor, keys = self._cursor, (syntax.arguments, "arguments", "parameters")
        yield from cursor.expect("{")
        if not marked and not (yield from cursor.sees('"name"')):
            yield from cursor.expect('"type" : "function" ,')
        name, others = "", dict[str, Any]()
        while not (yield from cursor.take("}")):
            key = yield from self._key()
            if key == "name":
                name = yield from self._quoted_name()
                self.begun = True
            elif key in keys and name and (yield from cursor.sees("{")):
                self._open(name)
                yield from self._literals().value()
                self._close()
                yield from self._attempt(self._rest_of_object())
                return
            else:
                others[key] = yield from read_value(cursor, self._spell)
            yield from cursor.take(",")
        given = [others[key] for key in keys if key in others]
        if not name or (not given and others.keys() - {"id", "type"}):  # then it is data
            raise MalformedError
        arguments = (given[0] if given else None) or {}
        if not isinstance(arguments := _decoded(arguments), dict):
            raise MalformedError
        text = to_json(plain_json("arguments", arguments))
        self._open(name)
        self._emit(text)
        self._close()

    def _rest_of_object(self) -> Reading[None]:
        while (yield from self._cursor.take(",")):
            yield from self._key()
            yield from read_value(self._cursor, self._spell)
        yield from self._cursor.skip("}")

    def _key(self) -> Reading[str]:
        key = yield from read_value(self._cursor, self._spell)
        yield from self._cursor.expect(":")
        return str(key)

    def _quoted_name(self) -> Reading[str]:
        yield from self._cursor.space()
        for name in self._names:
            for spelling in to_json(name), json.dumps(name), repr(name):
                if (yield from self._cursor.exactly(spelling)):
                    return name
        raise MalformedError

    # Calls that follow a pattern.

    def _patterned(self, syntax: ToolSyntax) -> Reading[None]:
        layout = syntax._layout
        yield from self._cursor.expect(layout.start)
        yield from self._call(syntax)
        yield from self._others(partial(self._call, syntax), layout.separator or "")
        yield from self._cursor.skip(layout.end)

    def _call(self, syntax: ToolSyntax) -> Reading[None]:
        cursor, layout = self._cursor, syntax._layout
        notation, tail = layout.notation, layout.call.tail
        name = yield from self._head(layout.call)
        if isinstance(notation, Literals):
            opening, closing = notation.brackets[0], notation.brackets[1]
            yield from cursor.expect(opening)
            self._open(name)
            if (yield from cursor.take("**")):
                yield from self._json()
                yield from cursor.skip(closing)
            else:
                yield from self._literals(notation.quote).pairs(notation.assign, closing)
        elif (first := (yield from cursor.space())) == "{":
            self._open(name)
            yield from self._json()
        elif isinstance(notation, Tags):
            self._open(name)
            yield from self._tags(notation, tail, self._functions[name].get("parameters") or {})
        elif (first and tail.strip() and (yield from cursor.sees(tail))) or not (
            first or cursor.cut
        ):
            self._open(name)
            self._emit("{}")
        else:
            raise MalformedError
        self._close()
        yield from cursor.skip(tail)

    def _json(self) -> Reading[None]:
        yield from self._cursor.expect("{")
        yield from self._literals().pairs(":", "}")

    def _head(self, pattern: Pattern) -> Reading[str]:
        """Pass the head. Return the name or the key in it."""
        cursor, head, label = self._cursor, pattern.head, ""
        yield from cursor.expect(head[0])
        self.begun = True
        for field, after in zip(head[1::2], head[2::2], strict=True):
            if field == "name":
                label = yield from self._name()
            else:
                text = yield from cursor.until(marks.words(after)[0], _FIELD_CHARACTERS)
                label = self._spell(text.strip()) if field == "key" else label
            yield from cursor.expect(after)
        return label

    def _name(self) -> Reading[str]:
        cursor = self._cursor
        yield from cursor.space()
        start = cursor.at
        for name in self._names:
            if (yield from cursor.exactly(name)) and not (yield from cursor.run(_NAME)):
                return name
            cursor.at = start
        raise MalformedError

    def _tags(self, tags: Tags, tail: str, parameters: dict[str, Any]) -> Reading[None]:
        cursor, (plain, typed), comma = self._cursor, tags._patterns, ""
        self._emit("{")
        while (yield from cursor.space()) or cursor.cut:
            if tail.strip() and (yield from cursor.sees(marks.words(tail)[0])):
                break
            start = cursor.at
            try:
                pattern, key = plain, (yield from self._head(plain))
            except MalformedError:
                cursor.at = start
                pattern, key = typed, (yield from self._head(typed))
            types = argument_types(parameters, key)
            if plain != typed:
                types = {"string"} if pattern is plain else set()
            self._emit(f"{comma}{to_json(key)}: ")
            yield from cursor.exactly(pattern.head[-1][len(pattern.head[-1].rstrip()) :])
            yield from self._tagged_value(pattern, tail, types)
            comma = ", "
        self._emit("}")

    def _tagged_value(self, pattern: Pattern, tail: str, types: set[str]) -> Reading[None]:
        cursor = self._cursor
        if "null" in types and not (
            (yield from cursor.sees("null")) or (yield from cursor.sees("None"))
        ):
            types = types - {"null"}
        if types == {"string"}:
            self._emit('"')
            yield from self._raw(pattern, tail, self._literals().text)
            self._emit('"')
        else:
            parts: list[str] = []
            yield from self._raw(pattern, tail, parts.append)
            self._emit(to_json(_typed(self._spell("".join(parts)), types)))

    def _raw(self, pattern: Pattern, tail: str, emit: Callable[[str], None]) -> Reading[None]:
        """A value may hold tags like those around it, so it ends only where the next argument or
        the whole of the call's tail follows. Models sometimes leave its own closing tag out."""
        cursor, start, opening = self._cursor, self._cursor.at, pattern.head[0]
        gap = pattern.tail[: len(pattern.tail) - len(pattern.tail.lstrip())]
        closes = marks.words(pattern.tail)[:1]
        signs = closes + marks.words(opening)[:1] + marks.words(tail)[:1] if closes else (gap,)
        while True:
            at, found = marks.first(cursor.text, cursor.at, signs)
            end = at - len(gap) if closes and cursor.text.endswith(gap, start, at) else at
            emit(cursor.text[start:end])
            start, cursor.at = end, at
            if not found:
                yield from cursor.more()
                continue
            closed = yield from cursor.take(pattern.tail)
            after = cursor.at
            if closed and not (closes and opening.strip()):
                return
            if (closed or end < at) and (
                (yield from cursor.sees(opening)) or (yield from cursor.skip(tail))
            ):
                cursor.at = after
                return
            cursor.at = at + len(found)


def _decoded(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def _typed(text: str, types: set[str]) -> Any:
    with suppress(ValueError):
        value = parse_value(text)
        if "string" not in types or type_of(value) in types - {"string"}:
            return value
    return text
