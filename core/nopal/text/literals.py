"""Turn values as models write them into JSON, as they come: JSON itself, Python's literals, and
keys without quotes."""

import json
import re
from collections.abc import Callable
from typing import Any

from nopal.text import marks
from nopal.text.cursor import Cursor, MalformedError, Reading
from nopal.text.messages import MAX_JSON_DEPTH, to_json

_WORD = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"[^:=,(){}\[\]\ud800-\udfff]*")
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX = re.compile("[0-9a-fA-F]+")


class LiteralReader:
    """Gives `emit` the JSON in parts. `quote` is a marker on both sides of a string that has no
    escapes, and `spell` turns the marks in a string into text."""

    def __init__(
        self,
        cursor: Cursor,
        emit: Callable[[str], None],
        spell: Callable[[str], str],
        quote: str = "",
    ) -> None:
        self._cursor, self._emit, self._spell, self._quote = cursor, emit, spell, quote

    def value(self, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        if depth > MAX_JSON_DEPTH:
            raise MalformedError
        if (yield from self._string()):
            return
        if (yield from cursor.take("{")):
            yield from self.pairs(":", "}", depth)
        elif (yield from cursor.take("[")):
            yield from self._items("]", depth)
        elif (yield from cursor.take("(")):
            yield from self._items(")", depth)
        else:
            word = yield from cursor.run(_WORD)
            if not _JSON_WORD.fullmatch(word := _PYTHON_WORDS.get(word, word)):
                raise MalformedError
            self._emit(word)

    def pairs(self, assign: str, close: str, depth: int = 0) -> Reading[None]:
        """An object, from after its opening bracket."""
        cursor, comma = self._cursor, ""
        self._emit("{")
        while not (yield from cursor.take(close)):
            self._emit(comma)
            if not (yield from self._string()):
                if not (key := (yield from cursor.run(_KEY)).strip()):
                    raise MalformedError
                self._emit(to_json(key))
            yield from cursor.expect(assign)
            self._emit(": ")
            yield from self.value(depth + 1)
            comma = yield from self._comma(close)
        self._emit("}")

    def text(self, text: str) -> None:
        """A part of a string."""
        self._emit(to_json(self._spell(text))[1:-1])

    def _items(self, close: str, depth: int) -> Reading[None]:
        comma = ""
        self._emit("[")
        while not (yield from self._cursor.take(close)):
            self._emit(comma)
            yield from self.value(depth + 1)
            comma = yield from self._comma(close)
        self._emit("]")

    def _comma(self, close: str) -> Reading[str]:
        if not (yield from self._cursor.sees(close)):
            yield from self._cursor.expect(",")
        return ", "

    def _string(self) -> Reading[bool]:
        cursor = self._cursor
        yield from cursor.space()
        for quote in filter(None, (self._quote, '"', "'")):
            if (yield from cursor.exactly(quote)):
                break
        else:
            return False
        self._emit('"')
        stops = [quote] if quote == self._quote else [quote, "\\"]
        while True:
            at, found = marks.first(cursor.text, cursor.at, stops)
            self.text(cursor.text[cursor.at : at])
            cursor.at = at + len(found)
            if found == quote:
                self._emit('"')
                return True
            yield from self._escape() if found else cursor.more()

    def _escape(self) -> Reading[None]:
        code = yield from self._cursor.need(1)
        if code in "ux":
            digits = yield from self._cursor.need(4 if code == "u" else 2)
            if not _HEX.fullmatch(digits):
                raise MalformedError
            self._emit(f"\\u{digits:0>4}")
        elif code in 'bfnrt"\\':
            self._emit("\\" + code)
        elif code in "'/":
            self._emit(code)
        else:  # as in Python, the backslash stays
            self._emit("\\\\")
            self._cursor.at -= 1


def read_value(cursor: Cursor, spell: Callable[[str], str] = str) -> Reading[Any]:
    """One value, given only when it is whole."""
    parts: list[str] = []
    yield from LiteralReader(cursor, parts.append, spell).value()
    return json.loads("".join(parts))


def parse_value(text: str) -> Any:
    """The value that is the whole of this text. Raises ValueError if there is none."""
    cursor = Cursor(text, ended=True)
    try:
        next(read_value(cursor))
    except StopIteration as done:
        if not text[cursor.at :].strip():
            return done.value
    raise MalformedError
