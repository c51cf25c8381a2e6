"""The thread pools, and the queue in which all of a process's models wait for the cores."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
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


@dataclass(eq=False, slots=True)
class _Ticket:
    owner: object
    cores: int
    thread: int = field(default_factory=threading.get_ident)
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Turns:
    """First come, first served: one step at a time for each owner, and no core used twice.

    A ticket comes and goes in one dict operation, with no lock and no context manager, so that
    a KeyboardInterrupt cannot leave one behind to block every later step.
    """

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._tickets: dict[_Ticket, None] = {}  # in order of arrival

    def reset(self) -> None:
        self._tickets.clear()

    def held_here(self, owner: object) -> bool:
        """Whether this thread is inside the owner's turn: in a signal handler or a custom op."""
        me = threading.get_ident()
        return any(t.owner is owner and t.thread == me for t in list(self._tickets))

    def run(
        self, owner: object, cores: int, check: Callable[[], None], work: Callable[[], None]
    ) -> None:
        """Do the work in its turn. `check` is called until then, and raises to give up."""
        if self._tickets and self.held_here(owner):
            raise NopalError("a model cannot be used from inside one of its own steps")
        ticket = _Ticket(owner, min(cores, self._cores))
        try:
            self._tickets[ticket] = None
            while len(self._tickets) > 1 and not self._admits(ticket):
                check()
                with suppress(Empty):
                    ticket.bell.get(timeout=0.1)
            check()
            work()
        finally:
            self._tickets.pop(ticket, None)
            for waiting in list(self._tickets):
                waiting.bell.put(None)

    def _admits(self, ticket: _Ticket) -> bool:
        tickets = list(self._tickets)
        # Only an owner's first ticket can be running. A thread whose step has called another
        # model is waiting for that one, so only its last ticket needs cores.
        first = {id(t.owner): t for t in reversed(tickets[: tickets.index(ticket)])}
        last = {t.thread: t for t in tickets}
        if id(ticket.owner) in first:
            return False
        busy = sum(t.cores for t in first.values() if last[t.thread] is t)
        return not ticket.cores or busy + ticket.cores <= self._cores


turns = Turns(default_threads())
os.register_at_fork(after_in_child=turns.reset)
