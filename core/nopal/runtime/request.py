"""A generation as the scheduler's job."""

import threading
from collections import deque
from time import perf_counter

from nopal.engine import Engine
from nopal.engine.job import Job
from nopal.engine.price import Price
from nopal.engine.sequence import WORTH_SHARING, Sequence
from nopal.graph.values import Floats
from nopal.runtime.drafts import Drafter
from nopal.runtime.generation import Generation
from nopal.runtime.reply import Piece, Reply

UNREAD_PIECES = 32  # how far other callers' steps carry a stream past its reader
_PROCESSOR_SECONDS = 0.002  # how long the next step waits for a logits_processor


class Request(Job):
    """The driver samples its rows, unless it has a logits_processor: then its caller does."""

    def __init__(
        self,
        generation: Generation,
        engine: Engine,
        sequence: Sequence,
        drafter: Drafter | None,
        lasting: bool = False,
    ) -> None:
        super().__init__(sequence, generation.settings.cancel, lasting)
        self.generation = generation
        self.scheduler = engine.scheduler
        self.pieces: deque[Piece] | None = None  # a stream's
        self._for_caller = bool(generation.settings.logits_processor)
        self._drafter = None if self._for_caller else drafter
        self._sampling = threading.RLock()
        self._followed: list[int] | None = None
        self._row: Floats | None = None
        self._row_time = self._start_time = 0.0
        self._rows = self._evaluated = self._prompt_tokens = 0
        self._prefilled = self._cut_short = False

    def complete(self) -> Reply:
        self.scheduler.run([self])
        return self.generation.reply()

    def advance(self) -> Piece | None:
        """A stream's next piece, or None after the last."""
        pieces = self.pieces
        assert pieces is not None
        try:
            while not pieces:
                if self.generation.done:
                    with self._sampling:  # under which the last piece is added
                        return pieces.popleft() if pieces else None
                self.scheduler.submit(self)
                self.scheduler.wait(lambda: bool(pieces) or self.needs_caller)
                if not pieces:
                    self.attend()
        except BaseException:
            self.abandon()
            raise
        return pieces.popleft()

    def abandon(self) -> None:
        """End the reply where it is. This never waits for a step."""
        self.abandoned = True
        with self._sampling:
            if not self.generation.done:
                self._cut_short = True
                self.generation.finish("cancelled")
                self._collect()

    @property
    def fulfilled(self) -> bool:
        return self.generation.done and not self._cut_short

    @property
    def paused(self) -> bool:
        return self._row is not None or len(self.pieces or ()) >= UNREAD_PIECES

    @property
    def expected(self) -> bool:
        return self._row is not None and perf_counter() < self._row_time + _PROCESSOR_SECONDS

    @property
    def needs_caller(self) -> bool:
        return self._row is not None or super().needs_caller

    def attend(self) -> None:
        self.raise_error()
        if self.cancelled:
            self.abandon()
        elif (row := self._row) is not None:
            start = perf_counter()
            with self._sampling:
                self._sample(row)
            self.spend(0, perf_counter() - start)
            self._row = None

    def update(self) -> None:
        ids, sequence = self.generation.ids, self.sequence
        self.first_wanted = len(ids) - 1
        if ids is self._followed:
            return sequence.extend(ids[len(sequence.tokens) :])
        if self._followed is None:
            self._start_time, self._prompt_tokens = perf_counter(), len(ids)
        sequence.become(ids, self.first_wanted)
        self._followed = ids
        if self._drafter:
            self._drafter.restart()
        # A template often writes the end of this prompt differently once it has been answered.
        reusable = self.lasting or self.scheduler.pool.budget
        if (
            sequence.layout.state_bytes
            and reusable
            and len(ids) - sequence.cached > 4 * WORTH_SHARING
        ):
            sequence.stops.add(len(ids) - WORTH_SHARING)
        return None

    def draft(self, price: Price) -> list[int]:
        most = int(min(self.generation.room - 1, self.sequence.draft_room))
        if self._drafter is None or most < 1 or not self._prefilled:
            return []
        start = perf_counter()
        drafts = self._drafter.guess(self.sequence.tokens, most, price)
        self.generation.work.decode_seconds += perf_counter() - start
        return drafts

    def take(self, rows: list[Floats], drafts: list[int]) -> int:
        generation, accepted = self.generation, 0
        if self._for_caller:
            self._row_time, self._row = perf_counter(), rows[0][0].copy()
            return 0
        with self._sampling:
            for row, draft in zip(rows[0], [*drafts, None], strict=True):
                length = len(generation.ids)
                self._sample(row)
                same = generation.ids is self._followed and generation.ids[length:] == [draft]
                if generation.done or not same:
                    break
                accepted += 1
            generation.work.drafted_tokens += len(drafts)
            generation.work.accepted_tokens += accepted
        if self._drafter and drafts:
            self._drafter.learn(accepted)
        return accepted

    def spend(self, tokens: int, seconds: float) -> None:
        work = self.generation.work
        if self._prefilled:
            work.decode_seconds += seconds
            return
        self._evaluated += tokens
        work.prefill_seconds += seconds
        if self._rows or self._row is not None:
            self._prefilled = True
            work.cached_tokens = max(0, self._prompt_tokens - self._evaluated)
            work.first_token_seconds += perf_counter() - self._start_time

    def leave(self) -> None:
        if self._drafter:
            self._drafter.close()

    def _sample(self, row: Floats) -> None:
        if not self.generation.done:
            self.generation.take(row)
            self.generation.work.decode_steps = self._rows
            self._rows += 1
            self._collect()

    def _collect(self) -> None:
        if self.pieces is not None and (self.generation.has_piece or self.generation.done):
            self.pieces.extend(filter(None, [self.generation.piece()]))
