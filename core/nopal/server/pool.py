"""The bounded queue, and the few sessions that requests share."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import nopal
from nopal.server.failures import Failure


@dataclass(eq=False)
class _Slot:
    session: nopal.Session
    prompt: str = ""  # the last one that it served


class Pool:
    """As many requests run at once as there are sessions. Use it from the event loop only."""

    def __init__(self, model: nopal.Model, sessions: int, queue: int) -> None:
        self._idle = [_Slot(model.session()) for _ in range(sessions)]  # least recently used first
        self._turns = asyncio.Semaphore(sessions)
        self._capacity = sessions + queue
        self._admitted = 0
        self.running = 0

    @property
    def waiting(self) -> int:
        return self._admitted - self.running

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._admitted >= self._capacity:
            raise Failure(429, "the server's queue is full; try again soon", "queue_full")
        self._admitted += 1
        try:
            async with self._turns:
                self.running += 1
                try:
                    yield
                finally:
                    self.running -= 1
        finally:
            self._admitted -= 1

    @contextmanager
    def session(self, prompt: str) -> Iterator[nopal.Session]:
        """During a turn, borrow the session that best suits a prompt."""
        slot = max(self._idle, key=lambda slot: _fit(slot.prompt, prompt))
        self._idle.remove(slot)
        last, slot.prompt = slot.prompt, prompt  # so that a retry finds a cancelled prefill's work
        try:
            yield slot.session
        except nopal.InputError:
            slot.prompt = last
            raise
        finally:
            self._idle.append(slot)


def _fit(old: str, new: str) -> tuple[int, int]:
    """Best is to continue a conversation. To share a system prompt is no reason to evict one."""
    if not old:
        return 2, 0
    if new.startswith(old):
        return 3, len(old)
    return (1, 0) if new.startswith(old[: len(old) * 9 // 10]) else (0, 0)
