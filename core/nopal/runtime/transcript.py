"""What the events of a reply add up to."""

import json
from collections import deque
from collections.abc import Callable, Collection, Sequence

from nopal.runtime.reply import CallDelta
from nopal.sampling.sampler import Logprob
from nopal.sampling.stops import StopMatcher
from nopal.text import Tokenizer, ToolCall, marks
from nopal.text.events import Event, Kind


class Transcript:
    """Its lists only grow. It is `over` at a stop string, or once it has `max_calls`.

    With `spaced`, a space at the very start is no part of the text. `thought_ends` are the texts
    which, as stop strings, end the reply with its thought.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        call_id: Callable[[], str] = str,
        max_calls: int | None = None,
        spaced: bool = False,
        thought_ends: Collection[str] = (),
    ) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.deltas: list[CallDelta] = []
        self.calls: list[ToolCall] = []
        self.logprobs: list[Logprob] = []  # of the tokens that have a part in the text
        self.scored: deque[tuple[int, int, Logprob]] = deque()  # each token's start and end
        self.stop: str | None = None
        self.over = False
        self._spellings = {marks.marked(tokenizer, s): s for s in stops} | {s: s for s in stops}
        self.controls = marks.ids_in(*self._spellings)
        self._stops = StopMatcher(list(self._spellings)) if stops else None
        self._halt = next((stop for stop in stops if stop in thought_ends), None)
        self._call_id, self._max_calls, self._spaced = call_id, max_calls, spaced
        self._call = CallDelta(-1, "", "", "")
        self._call_start = 0  # in `deltas`
        # A stop string may yet cut these tokens off. Each has its place in the text.
        self._unsure: deque[tuple[int, Logprob]] = deque()
        self._written = self._released = 0

    def add(self, events: list[Event]) -> None:
        """Take the events, and empty their list."""
        for kind, text, at in events:
            if self.over:
                break
            if kind is not Kind.TEXT:
                self._note(kind, text)
            elif self._stops or self.scored or self._spaced:
                self._write(text, at)
            elif text := text if text.isascii() else marks.unmarked(text):
                self.texts.append(text)
        events.clear()

    def finish(self, length: int) -> None:
        """`length` is that of all that was read, if the reply ended in its text."""
        if self._stops and not self.over:
            self._release(self._stops.flush())
        if not self.over:  # tokens that spell nothing
            self.logprobs += (each for _, each in self._unsure)
            self.logprobs += (each for start, _, each in self.scored if start == length)

    def _write(self, text: str, at: int) -> None:
        if self._spaced and text:
            at, text, self._spaced = at + text.startswith(" "), text.removeprefix(" "), False
        while self.scored and self.scored[0][0] < at + len(text):
            start, end, logprob = self.scored.popleft()
            if end > at or start == at:
                self._unsure.append((self._written + max(start - at, 0), logprob))
        text = text if self.controls else marks.unmarked(text)
        self._written += len(text)
        self._release(self._stops.push(text) if self._stops else text)
        if self._stops and self._stops.stop:
            self.stop, self.over = self._spellings[self._stops.stop], True

    def _release(self, text: str) -> None:
        self._released += len(text)
        while self._unsure and self._unsure[0][0] < self._released:
            self.logprobs.append(self._unsure.popleft()[1])
        if text := marks.unmarked(text):
            self.texts.append(text)

    def _note(self, kind: Kind, text: str) -> None:
        if kind is Kind.THOUGHT:
            self.thoughts.append(text)
            return
        if self._stops:  # what it holds is no stop string after all
            self._release(self._stops.flush())
        call = self._call
        if kind is Kind.PARAGRAPH and self.texts:
            self.texts.append("\n\n")
        elif kind is Kind.THOUGHT_CLOSED and self._halt:
            self.stop, self.over = self._halt, True
        elif kind is Kind.CALL_OPENED:
            self._call = CallDelta(call.index + 1, self._call_id(), text, "")
            self._call_start = len(self.deltas)
            self.deltas.append(self._call)
        elif kind is Kind.ARGUMENTS:
            self.deltas.append(CallDelta(call.index, call.id, call.name, text))
        elif kind is Kind.CALL_CLOSED:
            arguments = "".join(delta.arguments for delta in self.deltas[self._call_start :])
            self.calls.append(ToolCall(call.name, json.loads(arguments), call.id))
            self.over = len(self.calls) == self._max_calls
