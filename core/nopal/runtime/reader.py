"""Sort the tokens of a reply into thoughts, text and tool calls, as they come."""

import copy
from collections.abc import Sequence
from enum import Enum, auto
from typing import Self

from nopal.sampling.stops import StopMatcher
from nopal.text import ThoughtSyntax, Tokenizer, ToolCall, ToolSyntax, marks
from nopal.text.thoughts import Place
from nopal.text.tools import CallFinder, Functions

_HEADER_CHARACTERS = 256


class Section(Enum):
    LEAD = auto()  # at the start or after a thought, where nothing yet shows what follows
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()  # from the first call on, all is held until the end


class Output:
    """Text so far. With `trim`, whitespace is held in `gap` until more text follows it."""

    def __init__(self, trim: bool) -> None:
        self.texts: list[str] = []
        self.trim = trim
        self.gap = ""
        self._fresh = False

    def paragraph(self) -> None:
        """Start afresh, a blank line after what there is."""
        self.gap, self._fresh = "\n\n" if self.texts else "", True

    def write(self, text: str) -> None:
        text = text.lstrip() if self._fresh else text
        if body := text.rstrip() if self.trim else text:
            self.texts.append(self.gap + body)
            self.gap, self._fresh = "", False
        self.gap += text[len(body) :]


class Reader:
    """`thoughts` has marks. `printed` is the same syntax as plain text, if that counts too."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        strip_prefix: bool,
        place: Place = "start",
        thoughts: ThoughtSyntax | None = None,
        printed: ThoughtSyntax | None = None,
        syntax: ToolSyntax | None = None,
        functions: Functions | None = None,
    ) -> None:
        self.text, self.reasoning = Output(syntax is not None), Output(True)
        self.reasoning.paragraph()
        self.thoughts = thoughts
        self.part = Section.LEAD if thoughts and place != "answer" else Section.TEXT
        self.part = Section.THOUGHT if place == "thought" else self.part
        self.has_thought = place == "thought"
        self.after_thought = False  # and nothing since but whitespace or a header
        self.guarded = False  # whether the answer must start at a token of its own
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder(strip_prefix=strip_prefix)
        self._syntax, self._functions = syntax, functions or {}
        self._finder = CallFinder(syntax, functions) if syntax else None
        forms = [form for form in (thoughts, printed) if form]
        self._opens, self._closes = [f.open for f in forms], [f.close for f in forms]
        # Only a control token starts a thought in the middle of a text.
        self._breaks = [text for text in self._opens if marks.ids_in(text)]
        if thoughts and thoughts.header_end:
            self._breaks = [thoughts.close]
        stops = [*stops, *{marks.marked(tokenizer, stop) for stop in stops}.difference(stops)]
        self._stops, self._stop_ids = StopMatcher(stops), marks.ids_in(*stops)
        self._halts = any(close in stops for close in self._closes)
        self._shown = self._stop_ids | (syntax._shown if syntax else frozenset())
        self._shown |= marks.ids_in(*vars(thoughts).values()) if thoughts else frozenset()
        self._held = ""
        self._call: list[str] = []
        self._spaced = False
        # A plugin's subclass reads ids in its own way, so it is asked.
        self._own_way = syntax is not None and any(
            getattr(type(syntax), name) is not getattr(ToolSyntax, name)
            for name in ("is_call", "parse")
        )
        self._ids: list[int] = []

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def holding(self) -> bool:
        """Whether the last token is part of a call, or of what may become a marker."""
        return self.part is Section.CALL or bool(self._held.strip())

    def go_on(self) -> None:
        """The reply continues a message, so the space that it starts with counts."""
        self.reasoning = Output(True)

    def probe(self) -> Self:
        """A reader to try tokens on, from this place, with no effect on this one."""
        probe = copy.copy(self)
        probe.text, probe.reasoning = Output(True), Output(True)
        probe._decoder, probe._stops = copy.copy(self._decoder), StopMatcher(())
        probe._call, probe._ids = [], []
        return probe

    def push(self, token: int) -> None:
        text = marks.mark(token) if token in self._shown else self._decoder.push(token)
        if self._own_way and self.part is not Section.THOUGHT:
            self._ids.append(token)
            assert self._syntax is not None
            verdict = self.part is Section.CALL or self._syntax.is_call(self._ids)
            if verdict is None:
                self._held += text
                return
            if verdict:
                self.part, text, self._held = Section.CALL, self._held + text, ""
            elif not self._held:
                self._ids.clear()
        self._take(text)

    def begin_call(self, ids: Sequence[int]) -> None:
        """What follows is a call that starts with these ids, in place of what is held."""
        self.part, self._held, self._ids = Section.CALL, "", list(ids)
        self._call = [marks.from_ids(self._tokenizer, ids, self._shown)]

    def begin_exact(self, spaced: bool) -> None:
        """What follows is text to the letter, but for a leading space if `spaced`."""
        self.part, self._held, self._spaced = Section.TEXT, "", spaced
        self._finder, self._breaks, self._own_way = None, [], False
        self._decoder = self._tokenizer.decoder(strip_prefix=False)
        self.text, self.after_thought = Output(False), False

    def finish(self, whole: bool) -> list[ToolCall]:
        """Release what is held. Only a `whole` reply has calls."""
        self._take(self._decoder.flush())
        held, calls, self._held = self._held + "".join(self._call), [], ""
        if self.part is Section.THOUGHT:
            self.reasoning.write(marks.unmarked(held))
            return []
        if self.part is Section.LEAD and self._in_header(held):
            held = ""
        prose: list[str] = []
        if self.part is Section.CALL and whole and not self.stopped:
            assert self._syntax is not None
            assert self._finder is not None
            if self._own_way:
                calls = self._syntax.parse(self._ids, frozenset(self._functions))
            else:
                calls, prose = self._finder.split(held[self._finder.find(held)[0] :])
        if not calls:
            self._say(held)
        for text in prose if calls else ():
            self.text.write(marks.unmarked(self._stops.flush()))
            self.text.paragraph()
            self._say(text)
        self.text.write(marks.unmarked(self._stops.flush()))
        if self.text.gap and not calls and not self.after_thought:
            self.text.texts.append(self.text.gap)
        return calls

    def _take(self, text: str) -> None:
        if self.part is Section.CALL:
            self._call.append(text)
        elif self.part is Section.TEXT and not (self._finder or self._breaks):
            self._say(text)
        else:
            self._held += text
            while self._advance():
                pass

    def _advance(self) -> bool:
        """Read what is held, up to where the part changes. Return whether it did."""
        if self.part is Section.THOUGHT:
            return self._in_thought()
        if self.part is Section.TEXT:
            return self._in_text()
        if self.part is Section.CALL:
            self._call, self._held = [self._held], ""
            return False
        assert self.thoughts is not None
        return self._after_header() if self.thoughts.header_end else self._in_lead()

    def _in_lead(self) -> bool:
        start = self._held.lstrip()
        for opening in self._opens:
            if start.startswith(opening):
                return self._think(start.removeprefix(opening))
        if any(opening.startswith(start) for opening in self._opens):
            return False
        return self._answer(self._held)

    def _in_header(self, text: str) -> bool:
        if not self.thoughts or not self.thoughts.header_end or len(text) > _HEADER_CHARACTERS:
            return False
        start = marks.compact(text)
        leads = (self.thoughts.after, self.thoughts.answer.partition("final")[0], "to=")
        return any(start.startswith(lead) or lead.startswith(start) for lead in leads)

    def _after_header(self) -> bool:
        assert self.thoughts is not None
        header, ended, rest = self._held.partition(self.thoughts.header_end)
        if not self._in_header(header):
            return self._answer(self._held)
        if not ended:
            return False
        if self._finder and (found := self._finder.find(header))[1]:
            self.part, self._held = Section.CALL, self._held[found[0] :]
            return True
        return self._think(rest) if "analysis" in header else self._answer(rest)

    def _think(self, rest: str) -> bool:
        self.part, self._held, self.has_thought = Section.THOUGHT, rest, True
        self.reasoning.paragraph()
        return True

    def _answer(self, rest: str) -> bool:
        if self.after_thought:
            self.text.paragraph()
        self.part, self._held = Section.TEXT, rest
        return True

    def _in_thought(self) -> bool:
        at, close = self._first(self._closes)
        self.reasoning.write(marks.unmarked(self._held[:at]))
        self._held = self._held[at + len(close) :]
        if close:
            self.part, self.after_thought = Section.LEAD, True
            self._stops.stopped |= self._halts
            self._held = "" if self.guarded else self._held
        return bool(close)

    def _in_text(self) -> bool:
        at, found = self._first(self._breaks)
        call, certain = self._finder.find(self._held) if self._finder else (at, False)
        if certain and call <= at:
            at, found, self.part = call, "", Section.CALL
        elif not found:
            at = min(at, call)
        self._say(self._held[:at])
        self._held = self._held[at + len(found) :]
        if found in self._opens:
            return self._think(self._held)
        if found:
            self.part, self.after_thought = Section.LEAD, True
        return self.part is not Section.TEXT

    def _first(self, markers: Sequence[str]) -> tuple[int, str]:
        """Where the first marker is in what is held, and which; or where one may be starting."""
        found = [(at, marker) for marker in markers if (at := self._held.find(marker)) >= 0]
        return min(found) if found else (marks.partly_at(self._held, markers), "")

    def _say(self, text: str) -> None:
        if not text:
            return
        if self._spaced:
            text, self._spaced = text.removeprefix(" "), False
        if self.after_thought:
            text = text.lstrip()
            self.after_thought = not text
        if not self._shown:
            self.text.write(self._stops.push(text))
        else:
            text = text if self._stop_ids else marks.unmarked(text)
            self.text.write(marks.unmarked(self._stops.push(text)))
