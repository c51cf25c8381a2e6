"""A KV cache that many threads may reach, and one uses at a time."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from nopal.engine import Sequence
from nopal.errors import CancelledError, InputError, NopalError

T = TypeVar("T")


class Cancel(threading.Event):
    """One call's own flag. It follows the caller's event, which other calls may share."""

    def __init__(self, outer: threading.Event | None = None) -> None:
        if not isinstance(outer, threading.Event | None):
            raise InputError(f"cancel must be a threading.Event, not {outer!r}")
        super().__init__()
        self._outer = outer

    def is_set(self) -> bool:
        return super().is_set() or (self._outer is not None and self._outer.is_set())


class Cache:
    """The lock is held for one step, never between two, so an abandoned stream blocks nobody.

    A call is known by its `Cancel`. The newest call owns the cache, and an older one is refused.
    """

    def __init__(self, sequence: Sequence, check_model: Callable[[], None]) -> None:
        self._check_model = check_model
        self._sequence = sequence
        # One lock for each process: a forked child inherits locks that nobody will release.
        self._locks: dict[int, threading.RLock] = {}
        self._owner: Cancel | None = None
        self._running: Cancel | None = None
        self.closed = False

    @property
    def tokens(self) -> list[int]:
        return [] if self.closed else list(self._sequence.tokens)

    def run(self, call: Cancel, step: Callable[[Sequence], T], *, first: bool = True) -> T:
        with self._lock():
            self.check_open()
            if self._running is not None:
                raise NopalError(
                    "this session is in the middle of a call, which was interrupted by a fork or "
                    "is the caller's own; use a new session"
                )
            if call.is_set():
                raise CancelledError("the call was cancelled")
            if not first and self._owner is not call:
                raise NopalError(
                    "a later call took this session before the reply was finished; "
                    "give each concurrent reply a session of its own"
                )
            try:
                self._owner = self._running = call
                return step(self._sequence)
            except CancelledError:
                self.check_open()
                raise
            finally:
                self._running = None
                if self.closed:
                    self._sequence.close()

    def check_open(self) -> None:
        self._check_model()
        if self.closed:
            raise NopalError("this session is closed")

    def close(self) -> None:
        self.closed = True
        if (running := self._running) is not None:
            running.set()
        with self._lock():
            if self._running is None:  # or else a signal handler called us, from inside a step
                self._sequence.close()

    def _lock(self) -> threading.RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())
