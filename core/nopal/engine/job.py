"""What the engine works on: a sequence to evaluate, and something that takes its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from queue import SimpleQueue
from threading import Event
from typing import TYPE_CHECKING

from nopal.engine.native import ffi
from nopal.engine.price import Price
from nopal.engine.sequence import Sequence
from nopal.errors import CancelledError, ContextError, InputError
from nopal.graph.values import Floats

if TYPE_CHECKING:
    from nopal.engine.step import Segment


class State(Enum):
    WAITING = auto()  # for memory, a place in the batch or its sequence
    RUNNING = auto()
    PAUSED = auto()  # for its caller
    FINISHED = auto()


class Job(ABC):
    """The engine's thread calls all of its methods but `attend`, and puts its id in `outbox` when
    its caller has something to do. A `lasting` sequence keeps its pages when the job ends."""

    exclusive = False  # a later job on its sequence waits for it, rather than taking over
    finite = True  # NaN in its rows is an error
    samples_itself = False  # it is paused after each step, but only for a moment
    sampler = ffi.NULL  # an np_sampler that draws a token from each row, as part of the step
    until = ffi.NULL  # an np_until, if C may take several steps for it
    decoding = False  # it has had its first row, and now wants one for each token that it adds

    def __init__(self, sequence: Sequence, cancel: Event | None, lasting: bool) -> None:
        if not isinstance(cancel, Event | None):
            raise InputError(f"cancel must be a threading.Event, not {cancel!r}")
        self.sequence, self.lasting, self._cancel = sequence, lasting, cancel
        self.state = State.WAITING  # only `Planner.set_state` changes this
        self.error: BaseException | None = None
        self.first_wanted = 0  # the position of the next row that it takes
        self.recomputed = 0  # its length when it last started over for lack of memory
        self.suspect = False  # a step failed with it, so it runs alone and without drafts
        self.cancelled = False  # any thread may set this
        self.outbox: SimpleQueue[int] = SimpleQueue()

    def stopped(self) -> bool:
        if self._cancel is not None and self._cancel.is_set():
            self.cancelled = True  # for good, even if the event is cleared
        return self.cancelled or self.sequence.closed

    @abstractmethod
    def start(self) -> None:
        """The sequence is now this job's."""

    def draft(self, price: Price) -> list[int]:
        """Guess the tokens that follow the sequence's."""
        return []

    def steps(self) -> int:
        """How many steps C may take for it in a row."""
        return 1

    @abstractmethod
    def take(self, segment: "Segment", seconds: float) -> State:
        """Use a step's results, which the next overwrites. Return the state to go on in."""

    def resume(self) -> State | None:
        """Its caller has done what it was paused for. Return its state, unless it is to go on."""
        return None

    @abstractmethod
    def end(self) -> None:
        """It is finished, and about to give up the sequence."""

    @abstractmethod
    def attend(self) -> bool:
        """On its caller's thread: raise its error, or return whether it is to be resumed."""


class Evaluation(Job):
    """Append tokens, and pass on the rows of the last `wanted`, with the number of the first."""

    exclusive = True

    def __init__(
        self,
        sequence: Sequence,
        ids: list[int],
        wanted: int,
        receive: Callable[[int, list[Floats]], None],
        *,
        context: int,
        cancel: Event | None = None,
        lasting: bool = False,
        finite: bool = True,
    ) -> None:
        super().__init__(sequence, cancel, lasting)
        self.finite = finite
        self._ids, self._wanted, self._receive, self._context = ids, wanted, receive, context
        self._before = self._taken = 0
        self._outputs = len(sequence.program.outputs)

    def start(self) -> None:
        sequence = self.sequence
        self._before = len(sequence.tokens)
        if (end := self._before + len(self._ids)) > self._context:
            raise ContextError(end, self._context)
        sequence.extend(self._ids)
        sequence.prompt, self.first_wanted = end, end - self._wanted

    def take(self, segment: "Segment", seconds: float) -> State:
        if segment.wanted:
            self._receive(self._taken, [*map(segment.rows, range(self._outputs))])
            self._taken += segment.wanted
            self.first_wanted += segment.wanted
        return State.FINISHED if self._taken == self._wanted else State.RUNNING

    def end(self) -> None:
        if self.lasting and self._taken < self._wanted:
            self.sequence.truncate(self._before)

    def attend(self) -> bool:
        if self.state is State.FINISHED and self._taken < self._wanted:
            raise self.error or CancelledError("the call was cancelled")
        return False
