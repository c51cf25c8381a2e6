"""How a family writes its tool calls. The reader and the grammar both follow this description."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

from nopal.errors import PluginError
from nopal.text import marks
from nopal.text.messages import ToolCall, to_json
from nopal.text.notations import Literals, Pattern, Tags
from nopal.text.tokenizer import Tokenizer

Functions = Mapping[str, Mapping[str, Any]]  # by name, as `tools` gives them


@dataclass(frozen=True)
class Layout:
    """Calls are `start`, each as `call` with `separator` between, and `end`. All have marks."""

    start: str
    call: Pattern
    separator: str | None
    end: str
    notation: Literals | Tags | None
    marker: str
    end_marker: str
    openings: tuple[str, ...]  # the words at which calls may begin
    controls: frozenset[int]


@dataclass(frozen=True)
class ToolSyntax:
    """By default a call is a JSON object, with a name and the key that `arguments` gives.

    `marker` comes before such a call and `end_marker` after it. With `bare`, it is a call even
    without the marker. With `array`, the calls share one marker and a JSON array.

    Any other call is a pattern, `call`, with the fields `{name}` and `{arguments}`, and perhaps
    `{index}` for its number and `{any}` for text to pass over. Then the markers enclose all the
    calls, and `separator` parts them, or is None if a reply has only one. The arguments are a JSON
    object unless `notation` says otherwise.

    With `id_length`, an id is exactly that many ASCII letters and digits.
    """

    tokenizer: Tokenizer = field(repr=False)
    _: KW_ONLY
    marker: str | None = None
    end_marker: str | None = None
    bare: bool = False
    array: bool = False
    arguments: str = "arguments"
    id_length: int | None = None
    call: str | None = None
    separator: str | None = ""
    notation: Literals | Tags | None = None
    _layout: Layout = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.call is None and self.notation is not None:
            raise PluginError("a ToolSyntax with a notation needs a pattern in `call`")
        if not self.marker and self.call is None:
            object.__setattr__(self, "bare", True)
        object.__setattr__(self, "_layout", self._laid_out())

    def call_id(self, id: str | None = None) -> str:
        """An id that the family accepts: this one, one that it always maps to, or a new one."""
        if self.id_length is None:
            return id or f"call_{secrets.token_hex(12)}"
        if id and len(id) == self.id_length and id.isascii() and id.isalnum():
            return id
        seed = id.encode() if id else secrets.token_bytes()
        return hashlib.shake_128(seed).hexdigest(self.id_length)[: self.id_length]

    # The rest is shared with the reader, the grammar and the templates.

    def _laid_out(self) -> Layout:
        mark = partial(marks.marked, self.tokenizer)
        marker, end_marker = mark(self.marker or ""), mark(self.end_marker or "")
        start, separator, end = marker, self.separator and mark(self.separator), end_marker
        if self.call is None:
            call = Pattern(('{"name": "', "name", f'", "{self.arguments}": '), "}")
            gap = "\n" if end else ""
            start, end = "" if self.bare else start + gap, gap + end
            separator = ", " if self.array else f"{end}\n{start}"
            start, end = (start + "[", "]" + end) if self.array else (start, end)
            openings = marks.words(marker)[:1] + ("{", "[", "```") * self.bare
        else:
            Pattern.of(self.call, "name", "arguments")  # so that an error quotes it as it was given
            call = Pattern.of(mark(self.call), "name", "arguments")
            if not (openings := (marks.words(start) + marks.words(call.head[0]))[:1]):
                raise PluginError(f"{self.call!r} needs a marker, or some text before {{name}}")
        texts, notation = [marker, end, separator or "", *call.head, call.tail], self.notation
        if isinstance(notation, Literals):
            notation = replace(notation, quote=mark(notation.quote))
            texts.append(notation.quote)
        elif isinstance(notation, Tags):
            notation = Tags(mark(notation.pattern), mark(notation.typed))
            texts += notation.pattern, notation.typed
        controls = marks.ids_in(*texts)
        return Layout(start, call, separator, end, notation, marker, end_marker, openings, controls)

    def _name(self, name: str) -> str:
        return to_json(name)[1:-1] if self.call is None else name

    def _write(self, calls: Sequence[ToolCall]) -> str:
        layout = self._layout
        write = layout.notation._write if layout.notation else to_json
        texts = (
            layout.call.filled(name=self._name(call.name), index=str(index))
            + write(call.arguments)
            + layout.call.tail
            for index, call in enumerate(calls)
        )
        return layout.start + (layout.separator or "").join(texts) + layout.end
