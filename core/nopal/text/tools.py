"""Tool calls that are written as JSON objects, and what every syntax of calls shares."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nopal.text import marks
from nopal.text.literals import read_json
from nopal.text.messages import ToolCall, plain_json, to_json
from nopal.text.tokenizer import Tokenizer, checked_text

Functions = Mapping[str, Mapping[str, Any]]  # by name, as `tools` gives them
Found = tuple[list[tuple[Any, Any, Any]], int]  # each call's name, arguments and id; their end

_DECIDING_TOKENS = 32
_OPENINGS = ('{"name":', '{"type":"function"')
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_FENCE = r"```(?:json)?\s*"
_BARE_LEAD = rf"(?:{_FENCE})?(?:\[\s*)?"
_BARE_START = re.compile(r"[`\[{]")
_BARE_CHARACTERS = 256  # the most that is held back in doubt


@dataclass(frozen=True)
class Layout:
    """Calls are `start`, each as `before` NAME `between` JSON `after` with `again` between
    them, and `end`. This is how a call under a schema is written. The texts have marks."""

    start: str
    before: str
    between: str
    after: str
    again: str
    end: str


class ToolSyntax:
    """How a family writes its calls: as JSON objects, each with a name and arguments.

    `marker` is the token that comes before the calls, and `end_marker` one that follows each.
    With `bare`, such an object is a call even without the marker.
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
        self._shown: frozenset[int] = frozenset()  # the control tokens that mean something here
        opening = self._mark(marker or "")
        self._openings: tuple[str, ...] = (opening,) if marker else ()
        self._end = self._mark(end_marker or "")
        self._bare = bare or not marker
        self._arguments = arguments
        self._id_length = id_length
        gap = "\n" if end_marker else ""
        start = "" if self._bare else opening + gap
        end = gap + self._end
        again = ", " if array else f"{end}\n{start}"
        start, end = (start + "[", "]" + end) if array else (start, end)
        self._layout = Layout(start, '{"name": "', f'", "{arguments}": ', "}", again, end)

    def is_call(self, ids: Sequence[int]) -> bool | None:
        """Whether a reply that starts with these ids is a call; None while it may become one."""
        text = marks.compact(marks.from_ids(self._tokenizer, ids[:_DECIDING_TOKENS], self._shown))
        openings = (*map(marks.compact, self._openings), *(_OPENINGS if self._bare else ()))
        if text.startswith(openings):
            return True
        possible = any(opening.startswith(text) for opening in openings)
        return None if possible and len(ids) < _DECIDING_TOKENS else False

    def parse(self, ids: Sequence[int], names: Collection[str] | None = None) -> list[ToolCall]:
        """The calls in a finished reply, less any that are malformed.

        A call to a function outside `names` is malformed. The reply may stop right after the
        arguments, as a forced call does.
        """
        finder = CallFinder(self, None if names is None else {name: {} for name in names})
        return finder.split(marks.from_ids(self._tokenizer, ids, self._shown))[0]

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
        layout = self._layout
        text = layout.start if name is None else layout.start + self._head(name).rstrip(" ")
        return marks.to_ids(self._tokenizer, text)

    # The rest is shared with the other syntaxes, and with the runtime.

    def _mark(self, spelling: str) -> str:
        text = marks.marked(self._tokenizer, spelling)
        self._shown |= marks.ids_in(text)
        return text

    def _head(self, name: str) -> str:
        """One call, up to its arguments."""
        layout, name = self._layout, checked_text("the name", name)
        quoted = layout.before.endswith('"')
        return layout.before + (to_json(name)[1:-1] if quoted else name) + layout.between

    def _write(self, calls: Sequence[ToolCall]) -> str:
        layout = self._layout
        texts = (self._head(c.name) + to_json(c.arguments) + layout.after for c in calls)
        return layout.start + layout.again.join(texts) + layout.end

    def _read(self, text: str, at: int, functions: Functions) -> Found:
        """The calls that start at an opening. Raises ValueError if there are none."""
        markers = "|".join(map(re.escape, self._openings))
        lead = re.compile(rf"(?:{markers})?\s*({_FENCE})?").match(text, at)
        assert lead is not None
        objects, end = _objects(text, lead.end())
        closing = (r"(?:\s*```)?" if lead[1] else "") + rf"(?:\s*{re.escape(self._end)})?"
        closed = re.compile(closing).match(text, end)
        return [self._fields(call) for call in objects], closed.end() if closed else end

    def _fields(self, call: Any) -> tuple[Any, Any, Any]:
        if not isinstance(call, dict):
            raise ValueError("a call is a JSON object")
        key = next((k for k in (self._arguments, "arguments", "parameters") if k in call), None)
        if key is None and call.keys() - {"name", "id", "type"}:
            raise ValueError("an object with other keys is data")
        arguments = call.get(key) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        return call.get("name"), arguments, call.get("id")


def _objects(text: str, at: int) -> tuple[list[Any], int]:
    """A JSON value or the items of a list. At the end of the text, closing brackets may lack."""
    for closing in ("", "}", "]", "}]"):
        try:
            value, end = read_json(text + closing if closing else text, at)
        except ValueError:
            continue
        return value if isinstance(value, list) else [value], min(end, len(text))
    raise ValueError("not JSON")


class CallFinder:
    """Finds the calls to some functions, or to any, in a text that has marks."""

    def __init__(self, syntax: ToolSyntax, functions: Functions | None) -> None:
        self._syntax = syntax
        self._functions = functions
        self._bare: list[str] = []
        patterns = [*map(re.escape, syntax._openings)]
        if syntax._bare:  # other JSON is text, so only a function's name starts a call
            names = [""] if functions is None else [*map(to_json, functions)]
            named = rf'"name"\s*:\s*(?:{"|".join(map(re.escape, names))})'
            patterns.append(rf'{_BARE_LEAD}\{{\s*(?:{named}|"type"\s*:\s*"function")')
            self._bare = [_OPENINGS[1], *(_OPENINGS[0] + marks.compact(name) for name in names)]
        self._opening = re.compile("|".join(patterns))

    def find(self, text: str) -> tuple[int, bool]:
        """Where the first call starts, or may start if more follows, and whether it does."""
        if found := self._opening.search(text):
            return found.start(), True
        at = marks.partly_at(text, self._syntax._openings)
        if self._bare:
            for found in _BARE_START.finditer(text, max(0, len(text) - _BARE_CHARACTERS), at):
                start = marks.compact(text[found.start() :])
                rest = re.sub(f"^{_BARE_LEAD}", "", start)
                if "```json".startswith(start) or any(o.startswith(rest) for o in self._bare):
                    return found.start(), False
        return at, False

    def split(self, text: str) -> tuple[list[ToolCall], list[str]]:
        """The calls, and the prose around them. What is malformed is prose."""
        calls: dict[str, ToolCall] = {}
        prose, done, at = [], 0, 0
        while found := self._opening.search(text, at):
            try:
                fields, at = self._syntax._read(text, found.start(), self._functions or {})
                new = [self._call(*each) for each in fields]
                if not new:
                    raise ValueError("an empty list")
            except (ValueError, RecursionError):
                at = found.end()
                continue
            prose.append(text[done : found.start()])
            done = self._more(text, at, new)
            at = done
            for call in new:
                call = replace(call, id=self._syntax.call_id()) if call.id in calls else call
                calls[call.id] = call
        prose = [marks.unmarked(part) for part in (*prose, text[done:])]
        return list(calls.values()), [p for p in prose if not _BETWEEN_CALLS.fullmatch(p)]

    def _more(self, text: str, at: int, calls: list[ToolCall]) -> int:
        """Add the objects that follow a call with no marker of their own. Return their end."""
        while (gap := _BETWEEN_CALLS.match(text, at)) and text.startswith("{", gap.end()):
            try:
                fields, end = ToolSyntax._read(self._syntax, text, gap.end(), {})
                calls += [self._call(*each) for each in fields]
            except (ValueError, RecursionError):
                break
            at = end
        return at

    def _call(self, name: Any, arguments: Any, id: Any) -> ToolCall:
        if not checked_text("name", name) or not isinstance(arguments, dict):
            raise ValueError("a call has a name and arguments")
        if self._functions is not None and name not in self._functions:
            raise ValueError("no such function")
        id = self._syntax.call_id(checked_text("id", id) if isinstance(id, str) else None)
        return ToolCall(name, plain_json("arguments", arguments), id)
