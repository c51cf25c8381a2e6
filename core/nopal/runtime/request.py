"""A generation as the engine's job."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

from nopal.engine.job import Job, State
from nopal.engine.layout import PAGE
from nopal.engine.native import ffi
from nopal.engine.price import Price
from nopal.engine.scheduler import Scheduler
from nopal.engine.sequence import Scope, Sequence
from nopal.engine.step import Segment
from nopal.graph.values import Floats
from nopal.runtime.drafts import Drafter
from nopal.runtime.generation import Generation
from nopal.runtime.reply import Piece, Reply

UNREAD_PIECES = 32  # how far a stream may get ahead of its reader
_REWRITTEN = 8  # tokens at a prompt's end that a template may write differently once it is answered


class Request(Job):
    """A logits_processor or a grammar may be slow, so with one, the request is paused while its
    caller samples. The generation belongs to the caller then, and once the request is finished."""

    def __init__(
        self,
        generation: Generation,
        scheduler: Scheduler,
        sequence: Sequence,
        drafter: Drafter | None,
        lasting: bool = False,
    ) -> None:
        settings = generation.settings
        super().__init__(sequence, settings.cancel, lasting)
        self.generation, self.scheduler = generation, scheduler
        self.collected = False  # whether the last piece is in
        self.pieces: deque[Piece] | None = None  # a stream's
        self.reader: Callable[[], object] = object  # gives None once the stream is dropped
        self.samples_itself = bool(settings.logits_processor) or generation.constrained
        if not self.samples_itself:
            self.sampler = generation.sampler.in_step
        if self.sampler and settings.logprobs is None:
            self._ends = ffi.new("int32_t[]", list(generation.ends))
            self.until = ffi.new("np_until *", {"ends": self._ends, "end_count": len(self._ends)})
        self._drafter = None if settings.logits_processor else drafter
        self._followed: list[int] | None = None
        self._unsampled: tuple[Floats, list[int]] | None = None  # rows and drafts, for the caller
        self._rows = self._accepted = self._evaluated = 0

    def complete(self) -> Reply:
        self.scheduler.run([self])
        return self.generation.reply()

    def stopped(self) -> bool:
        self.cancelled = self.cancelled or self.reader() is None
        return super().stopped()

    def start(self) -> None:
        settings, sequence = self.generation.settings, self.sequence
        self._started, self._prompt_tokens = perf_counter(), len(self.generation.ids)
        sequence.move_to(Scope.of(settings.cache_salt, settings.cache_prompt))
        self._follow()
        if sequence.layout.state_bytes and (self.lasting or not sequence.scope.private):
            stop = len(sequence.tokens) - _REWRITTEN
            sequence.stops.add(stop if self.lasting else stop // PAGE * PAGE)

    def draft(self, price: Price) -> list[int]:
        if self._drafter is None or not self._rows:
            return []
        most = min(self.generation.room - 1, self.sequence.draft_room)
        return self._drafter.guess(self.sequence, self.generation.sampler, most, price)

    def steps(self) -> int:
        if not (self.until and self._rows):
            return 1
        if self._drafter:
            self.until.text, self.until.repeat = self._drafter.lookup.watch()
        unread = UNREAD_PIECES - len(self.pieces or ())
        return min(self.generation.room, self.sequence.draft_room + 1, unread)

    def take(self, segment: Segment, seconds: float) -> State:
        work = self.generation.work
        if self._rows:
            work.decode_seconds += seconds
        else:
            self._evaluated += segment.count
            work.prefill_seconds += seconds
        if not segment.wanted:
            return State.RUNNING
        if not self._rows:
            work.cached_tokens = max(0, self._prompt_tokens - self._evaluated)
            work.first_token_seconds += perf_counter() - self._started
        self.decoding = True
        if self._drafter:
            self._drafter.observe(segment)
        if self.samples_itself:
            self._unsampled = segment.rows().copy(), self.sequence.drafts
            return State.PAUSED
        self.generation.sampler.drawn = segment.drawn
        self._sample(segment.rows(), self.sequence.drafts)
        return self.resume() or State.RUNNING

    def resume(self) -> State | None:
        if self._unsampled is not None:
            return State.PAUSED
        if self.sequence.drafts:
            self.sequence.accept(self._accepted)
        if self.generation.done:
            return State.FINISHED
        self._follow()
        return State.PAUSED if len(self.pieces or ()) >= UNREAD_PIECES else None

    def end(self) -> None:
        if self.lasting:
            done = self.generation.done and self.error is None
            self.sequence.truncate(len(self.sequence.tokens) if done else self.sequence.cached)
            self.sequence.publish()
        if self._drafter:
            self._drafter.close()

    def attend(self) -> bool:
        if self.state is State.FINISHED:
            if self.error is not None:
                raise self.error
            if not self.generation.done:
                self.generation.finish("cancelled")
                self._collect()
        elif self._unsampled is not None and not self.stopped():
            start, first = perf_counter(), not self._rows
            self._sample(*self._unsampled)
            self.generation.work.decode_seconds += 0 if first else perf_counter() - start
            self._unsampled = None
            return True
        return False

    def _follow(self) -> None:
        """Give the sequence the generation's tokens, which have grown or else been replaced."""
        ids, sequence = self.generation.ids, self.sequence
        self.first_wanted = len(ids) - 1
        if ids is self._followed:
            return sequence.extend(ids[len(sequence.tokens) :])
        sequence.become(ids, self.first_wanted, self.generation.spans)
        self._followed = ids
        if self._drafter:
            self._drafter.restart()

    def _sample(self, rows: Floats, drafts: list[int]) -> None:
        """Take rows until the token chosen is not the one that was guessed.

        After several steps in a row, there is one row of logits, and none is needed.
        """
        generation, accepted, guessed = self.generation, 0, len(rows) > 1
        while True:
            length = len(generation.ids)
            generation.take(rows[accepted * guessed])
            generation.work.decode_steps, self._rows = self._rows, self._rows + 1
            self._collect()
            if accepted == len(drafts) or generation.done or generation.ids is not self._followed:
                break
            if generation.ids[length:] != [drafts[accepted]]:
                break
            accepted += 1
        self._accepted = accepted
        if guessed and self._drafter:
            generation.work.drafted_tokens += len(drafts)
            generation.work.accepted_tokens += accepted
            self._drafter.learn(accepted)

    def _collect(self) -> None:
        generation = self.generation
        if self.pieces is not None and (generation.has_piece or generation.done):
            self.pieces.extend(filter(None, [generation.piece()]))
            self.collected = generation.done
            self.outbox.put(id(self))
