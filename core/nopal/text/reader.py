"""Turn the tokens of a reply into events, as they come."""

import codecs
from collections.abc import Collection, Sequence
from enum import Enum, auto

from nopal.text import marks
from nopal.text.calls import BETWEEN_CALLS, CallReader
from nopal.text.cursor import Cursor, MalformedError, Reading
from nopal.text.events import Event, Kind
from nopal.text.thoughts import Place, ThoughtSyntax
from nopal.text.tokenizer import Tokenizer
from nopal.text.tools import Functions, ToolSyntax

_HEADER_CHARACTERS = 256


class Section(Enum):
    LEAD = auto()  # at the start or after a thought, where nothing yet shows what follows
    THOUGHT = auto()
    TEXT = auto()


class Reader:
    """Adds to `events`, which its user empties. The control tokens in `shown` stay in the text.

    `continuing` says that the reply goes on with a message, so that its first space counts.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        strip_prefix: bool = False,
        place: Place = "start",
        continuing: bool = False,
        thoughts: ThoughtSyntax | None = None,
        syntaxes: Sequence[ToolSyntax] = (),
        functions: Functions | None = None,
        shown: Collection[int] = (),
    ) -> None:
        self.events: list[Event] = []
        self.length = 0  # of all the text so far
        self.section = Section.TEXT
        self.led = place == "thought"  # whether a thought or a header has come
        self._piece = tokenizer.piece
        self._strip_prefix = strip_prefix and tokenizer._space_prefix
        self._undecoded = b""
        self._cursor = Cursor()
        self._thoughts = marked = thoughts and thoughts._marked(tokenizer)
        self._printed = thoughts  # a model may spell its markers out
        self._closes = [marked.close] if marked else []
        self._calls = CallReader(self._cursor, syntaxes, functions or {}) if syntaxes else None
        layouts = [syntax._layout for syntax in syntaxes]
        self._openings = [*dict.fromkeys(word for each in layouts for word in each.openings)]
        self._shown = frozenset(shown).union(*(each.controls for each in layouts))
        self._shown |= marks.ids_in(*marked._texts.values()) if marked else frozenset()
        self._enclosed = continuing  # whether the answer may have an end of its own
        self._fresh = False  # whether the whitespace that comes next is no part of the text
        self._thought_gap = ""
        self._call_start = 0
        self._signs: frozenset[str] | None = None  # text without these may go straight out
        self._reading = self._read(place, continuing)
        next(self._reading)

    def push(self, token: int) -> None:
        if token in self._shown:
            text = marks.mark(token)
        else:
            data = self._undecoded + self._piece(token)
            if self._strip_prefix and data:
                data, self._strip_prefix = data.removeprefix(b" "), False
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._undecoded = data[used:]
        start = self.length
        self.length += len(text)
        if self._signs is not None and self._signs.isdisjoint(text):
            self._cursor.offset = self.length
            self.events.append((Kind.TEXT, text, start))
        elif text:
            self._cursor.text += text
            next(self._reading)

    def finish(self, whole: bool) -> None:
        """Read what is held. A reply is `whole` if the model ended it."""
        cursor, rest = self._cursor, self._undecoded.decode(errors="replace")
        cursor.text, cursor.ended, cursor.cut = cursor.text + rest, True, not whole
        self.length += len(rest)
        next(self._reading, None)

    # These are for a reply that must come to fit a grammar.

    @property
    def held(self) -> str:
        """The text that is in no event yet, or is in a call that has not ended."""
        return self._cursor.text

    @property
    def in_character(self) -> bool:
        return bool(self._undecoded)

    @property
    def call(self) -> str | None:
        """The text of the calls that are being written, if any are. One in a thought counts."""
        return self.held[self._call_start :] if self._calls and self._calls.begun else None

    def resumption(self, answer: bool) -> str:
        """What leads from here, with only whitespace held, to a call or else to an `answer`."""
        thoughts, held = self._thoughts, self.held
        if thoughts is None or self.section is Section.TEXT:
            return ""
        header = thoughts.answer if answer and (self.led or thoughts.header_end) else ""
        if self.section is Section.THOUGHT:
            return ("" if held else thoughts.gap) + thoughts.close + thoughts.after + header
        after = thoughts.after if self.led else ""
        return (after[len(held) :] if after.startswith(held) else after.strip()) + header

    def verbatim(self, keep: bool) -> None:
        """From here on all is text, to the letter. So is what is held, if asked to `keep` it."""
        self._cursor.drop(0 if keep else len(self.held))
        self._cursor.at, self._fresh, self._calls = 0, False, None
        self._thoughts, self._openings, self._strip_prefix = None, [], False
        self._reading = self._read("answer", True)
        next(self._reading)

    def _read(self, place: Place, continuing: bool) -> Reading[None]:
        section: Section | None = Section.LEAD
        if place == "thought":
            section = Section.THOUGHT
        elif place == "answer" or self._thoughts is None:
            section = Section.TEXT
        self._fresh = place == "thought" and not continuing
        steps = {Section.LEAD: self._lead, Section.THOUGHT: self._thought, Section.TEXT: self._text}
        while section is not None:
            self.section = section
            section = yield from steps[section]()

    def _lead(self) -> Reading[Section | None]:
        cursor, thoughts, printed = self._cursor, self._thoughts, self._printed
        assert thoughts is not None and printed is not None
        if (yield from cursor.take(thoughts.close)):  # a second time
            return self._enter(Section.LEAD)
        if thoughts.header_end:
            yield from cursor.skip(thoughts.after)
            self._call_start = cursor.at
            if self._calls and (yield from self._calls.read(self.events)):
                return self._enter(Section.LEAD)
        elif self.led:
            yield from cursor.take(thoughts.after)
        for form in thoughts, printed:
            if (yield from cursor.take(form.open)):
                self._closes = [thoughts.close, form.close]
                return self._enter(Section.THOUGHT)
        if thoughts.answer and (yield from cursor.take(thoughts.answer)):
            self._enclosed = True
            return self._enter(Section.TEXT)
        if thoughts.header_end and (yield from self._header(thoughts)):
            return self._enter(Section.TEXT)
        if self.led:
            return self._enter(Section.TEXT)
        cursor.at = 0
        return Section.TEXT

    def _header(self, thoughts: ThoughtSyntax) -> Reading[bool]:
        """Pass a header of another kind, or one that was cut short."""
        cursor, start = self._cursor, self._cursor.at
        if not (yield from cursor.take(marks.words(thoughts.open)[0])):
            return False
        try:
            yield from cursor.until(thoughts.header_end, _HEADER_CHARACTERS)
        except MalformedError:
            cursor.at = len(cursor.text) if cursor.ended else start
            return cursor.ended
        return (yield from cursor.take(thoughts.header_end))

    def _enter(self, section: Section) -> Section:
        self._cursor.drop(self._cursor.at)
        self._fresh = self.led = True
        return section

    def _thought(self) -> Reading[Section | None]:
        cursor = self._cursor
        markers = [
            *self._closes,
            *(word for word in self._openings if word not in ("{", "[", "```")),
        ]
        while found := (yield from self._prose(Kind.THOUGHT, markers, trim=True)):
            if found in self._closes:
                cursor.at += len(found)
                self.events.append((Kind.THOUGHT_CLOSED, "", 0))
                return self._enter(Section.LEAD)
            if (yield from self._last_calls()):
                return None
            cursor.at += len(found)
        return None

    def _last_calls(self) -> Reading[bool]:
        """Calls in a thought are only drafts, unless the model ends its reply with them."""
        assert self._calls is not None
        cursor, start, calls = self._cursor, self._cursor.at, self._calls
        events: list[Event] = []
        self._call_start = start
        while (yield from calls.read(events)):
            calls.begun = True
            if not (yield from cursor.space()) and not cursor.cut:
                self.events += events
                return True
        cursor.at, calls.broken = start, 0
        return False

    def _text(self) -> Reading[Section | None]:
        cursor, thoughts, calls = self._cursor, self._thoughts, self._calls
        opens, ends = [], []
        if thoughts and thoughts.header_end:
            ends = [thoughts.close]
        elif thoughts:
            ends = [thoughts.answer_end] if thoughts.answer_end and self._enclosed else []
            # Only a control token starts a thought in the middle of a text.
            opens = [thoughts.open] if marks.ids_in(thoughts.open) else []
        markers, called = [*opens, *ends, *self._openings], False
        while found := (yield from self._prose(Kind.TEXT, markers, trim=bool(calls or ends))):
            self._call_start = cursor.at
            if found in opens or found in ends:
                cursor.at += len(found)
                return self._enter(Section.THOUGHT if found in opens else Section.LEAD)
            if calls and (yield from calls.read(self.events)):
                cursor.drop(cursor.at)
                yield from cursor.run(BETWEEN_CALLS)
                cursor.drop(cursor.at)
                self._fresh = called = True
            else:
                cursor.at += len(found)
        if not (called or self._fresh):
            self._say(Kind.TEXT, len(cursor.text))
        return None

    def _prose(self, kind: Kind, markers: Sequence[str], trim: bool) -> Reading[str]:
        """Give out the text up to the first of the markers, and return that, or nothing at the
        end. With `trim`, whitespace is held until more text follows it."""
        cursor = self._cursor
        signs = None if trim else frozenset(marker[0] for marker in markers)
        while True:
            at, found = marks.first(cursor.text, cursor.at, markers)
            cursor.at = len(cursor.text) if cursor.ended and not found else at
            self._say(kind, len(cursor.text[: cursor.at].rstrip()) if trim else cursor.at)
            if found or cursor.ended:
                return found
            self._signs = None if cursor.text or self._fresh else signs
            yield
            self._signs = None

    def _say(self, kind: Kind, count: int) -> None:
        cursor = self._cursor
        text = cursor.text[:count].lstrip() if self._fresh else cursor.text[:count]
        if kind is Kind.THOUGHT and (thought := marks.unmarked(text)):
            self.events.append((kind, self._thought_gap * self._fresh + thought, 0))
            self._fresh, self._thought_gap = False, "\n\n"
        elif kind is Kind.TEXT and text:
            self.events += [(Kind.PARAGRAPH, "", 0)] * self._fresh
            self.events.append((kind, text, cursor.offset + count - len(text)))
            self._fresh = False
        cursor.drop(count)
