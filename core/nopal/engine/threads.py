"""The thread pools, and the queue in which all of a process's models wait for the cores."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nopal.engine.machine import default_threads
from nopal.engine.native import ffi, lib
from nopal.errors import NopalError, OutOfMemoryError


class Pool:
    """Worker threads, started on first use, and again in the child after a fork."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._process = 0
        self._handle: Any = None

    def handle(self) -> Any:
        if self._process != (process := os.getpid()):
            created = lib.np_pool_create(self.threads)
            if not created:
                raise OutOfMemoryError(f"the system refused to start {self.threads} threads")

            def destroy(pool: Any, getpid: Callable[[], int] = os.getpid) -> None:
                if getpid() == process:  # a child has no threads to join
                    lib.np_pool_destroy(pool)

            self._handle, self._process = ffi.gc(created, destroy), process
        return self._handle

    def close(self) -> None:
        if self._handle is not None:
            ffi.release(self._handle)
        self._handle, self._process = None, 0


@dataclass(eq=False)
class _Ticket:
    owner: object
    cores: int
    thread: int = field(default_factory=threading.get_ident)


class Turns:
    """First come, first served: one step at a time for each owner, and no core used twice."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._tickets: list[_Ticket] = []

    def held_here(self, owner: object) -> bool:
        """Whether this thread is inside the owner's turn: in a signal handler or a custom op."""
        me = threading.get_ident()
        return any(t.owner is owner and t.thread == me for t in self._tickets[:])

    @contextmanager
    def take(self, owner: object, cores: int, check: Callable[[], None]) -> Iterator[None]:
        """Wait for a turn. `check` is called meanwhile, and raises to give up."""
        if self.held_here(owner):
            raise NopalError("a model cannot be used from inside one of its own steps")
        ticket = _Ticket(owner, min(cores, self._cores))
        try:
            with self._changed:
                self._tickets.append(ticket)
                while not self._admits(ticket):
                    check()
                    self._changed.wait(0.1)
            check()
            yield
        finally:
            with self._changed:
                if ticket in self._tickets:
                    self._tickets.remove(ticket)
                self._changed.notify_all()

    def _admits(self, ticket: _Ticket) -> bool:
        ahead = self._tickets[: self._tickets.index(ticket)]
        if any(other.owner is ticket.owner for other in ahead):
            return False
        if not ticket.cores or any(other.thread == ticket.thread for other in ahead):
            return True
        return sum(other.cores for other in ahead) + ticket.cores <= self._cores


turns = Turns(default_threads())
os.register_at_fork(after_in_child=turns.reset)
