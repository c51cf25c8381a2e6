"""What requests share: places to run, a queue, and memory for bodies. For the event loop only."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from nopal.server.failures import Failure

SMALL_BODY = 1 << 16  # a connection buffers this much anyway, so large bodies cannot crowd it out


class Capacity:
    def __init__(self, sessions: int, queue: int, body_bytes: int) -> None:
        self.places = asyncio.Semaphore(sessions)
        self.requests = sessions + queue
        self.body_bytes = body_bytes  # still free
        self.running = 0
        self.waiting = 0


@dataclass
class Ticket:
    """One request's share of the capacity."""

    capacity: Capacity
    running: bool = False
    body_bytes: int = 0

    def hold(self, size: int) -> None:
        """Account for a body that has grown to this size."""
        more = max(size - SMALL_BODY, 0) - self.body_bytes
        if more > self.capacity.body_bytes:
            message = "the server holds too many large requests; try again soon"
            raise Failure(429, message, "bodies_too_large")
        self.capacity.body_bytes -= more
        self.body_bytes += more

    async def enter(self, ready: Callable[[], Awaitable[object]]) -> None:
        """Wait for `ready`, which holds up no other request, and then for a place."""
        if self.capacity.running + self.capacity.waiting >= self.capacity.requests:
            raise Failure(429, "the server's queue is full; try again soon", "queue_full")
        self.capacity.waiting += 1
        try:
            await ready()
        finally:
            self.capacity.waiting -= 1
        await self.resume()

    async def resume(self) -> None:
        if self.running:
            return
        self.capacity.waiting += 1
        try:
            await self.capacity.places.acquire()
        finally:
            self.capacity.waiting -= 1
        self.capacity.running += 1
        self.running = True

    def pause(self) -> None:
        if self.running:
            self.running = False
            self.capacity.running -= 1
            self.capacity.places.release()

    def leave(self) -> None:
        self.pause()
        self.hold(0)
