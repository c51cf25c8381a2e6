"""What the scheduler works on: a sequence to evaluate, and something that takes its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from threading import Event

from nopal.engine.price import Price
from nopal.engine.sequence import Sequence
from nopal.errors import CancelledError, ContextError, InputError, NopalError
from nopal.graph.values import Floats


class Job(ABC):
    """The scheduler calls the hooks here on whichever thread is driving.

    A job on a `lasting` sequence leaves its pages there; any other leaves them to the pool.
    """

    exclusive = False  # a later job on its sequence waits for it, rather than taking over
    finite = True  # NaN in its rows is an error

    def __init__(self, sequence: Sequence, cancel: Event | None, lasting: bool = False) -> None:
        if not isinstance(cancel, Event | None):
            raise InputError(f"cancel must be a threading.Event, not {cancel!r}")
        self.sequence = sequence
        self.lasting = lasting
        self.first_wanted = 0  # the position of the next row that it takes
        self.error: BaseException | None = None
        self.retired = False
        self.abandoned = False  # any thread may set this
        self.begun = self.admitted = self.careful = False
        self._cancel = cancel

    @property
    def cancelled(self) -> bool:
        if self._cancel is not None and self._cancel.is_set():
            self.abandoned = True  # for good, even if the event is cleared
        return self.abandoned

    @property
    @abstractmethod
    def fulfilled(self) -> bool: ...

    @property
    def over(self) -> bool:
        ended = self.retired or self.error is not None or self.sequence.closed
        return ended or self.fulfilled or self.cancelled

    @property
    def paused(self) -> bool:
        """Whether it waits for its caller."""
        return False

    @property
    def expected(self) -> bool:
        """Whether its caller should be back within moments, so that the next step may wait."""
        return False

    @property
    def needs_caller(self) -> bool:
        return self.retired or self.error is not None or self.sequence.closed or self.cancelled

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error
        if self.sequence.closed and not self.fulfilled:
            raise NopalError("this session is closed")

    def attend(self) -> None:
        """Do what it needs of its caller, on the caller's thread."""
        self.raise_error()
        if not self.fulfilled and self.cancelled:
            raise CancelledError("the call was cancelled")

    @abstractmethod
    def update(self) -> None:
        """Before each step: give the sequence the tokens that it should have."""

    def draft(self, price: Price) -> list[int]:
        """Guess the tokens that follow the sequence's."""
        return []

    @abstractmethod
    def take(self, rows: list[Floats], drafts: list[int]) -> int:
        """Use each output's rows from `first_wanted`, without keeping them. Count right drafts."""

    def spend(self, tokens: int, seconds: float) -> None:  # noqa: B027
        """After each step that evaluated some of its tokens."""

    def leave(self) -> None:  # noqa: B027
        """When it is retired."""

    @property
    def fallback(self) -> int:
        """How many tokens a lasting sequence keeps if the job does not complete."""
        return min(self.sequence.cached, len(self.sequence.tokens))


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
        self._ids = ids
        self._wanted = wanted
        self._receive = receive
        self._context = context
        self._before: int | None = None
        self._taken = 0

    @property
    def fulfilled(self) -> bool:
        return self._taken == self._wanted

    @property
    def fallback(self) -> int:
        return len(self.sequence.tokens) if self._before is None else self._before

    def update(self) -> None:
        if self._before is None:
            if (end := len(self.sequence.tokens) + len(self._ids)) > self._context:
                raise ContextError(end, self._context)
            self._before, self.first_wanted = len(self.sequence.tokens), end - self._wanted
            self.sequence.extend(self._ids)

    def take(self, rows: list[Floats], drafts: list[int]) -> int:
        self._receive(self._taken, rows)
        self._taken += len(rows[0])
        self.first_wanted += len(rows[0])
        return 0
