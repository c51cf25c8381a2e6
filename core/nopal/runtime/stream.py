"""A reply that is read while it is generated, with `for` or `async for`."""

import threading
from collections import deque
from collections.abc import AsyncGenerator
from typing import Self

from nopal.errors import NopalError
from nopal.runtime.reply import Piece, Reply
from nopal.runtime.request import UNREAD_PIECES, Request


class Stream:
    """An iterator of pieces. Nothing is computed until the first is asked for."""

    def __init__(self, request: Request) -> None:
        self._request = request
        request.pieces = deque()
        self._reading = threading.RLock()

    @property
    def reply(self) -> Reply:
        """The reply so far, which is the whole reply once the pieces have run out."""
        return self._request.generation.reply()

    def cancel(self) -> None:
        """End the reply, with the finish reason "cancelled". Any thread may call this."""
        self._request.abandoned = True

    def close(self) -> None:
        """Cancel, and unless another thread is reading, settle `reply` now."""
        self.cancel()
        if self._reading.acquire(blocking=False):
            try:
                self._request.abandon()
            finally:
                self._reading.release()

    def __del__(self) -> None:
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        # Once cancelled, whoever holds the lock (`close`, perhaps) is about to release it.
        if not self._reading.acquire(blocking=False) and not (
            self._request.cancelled and self._reading.acquire(timeout=5)
        ):
            raise NopalError("another thread is reading this stream")
        try:
            piece = self._request.advance()
        finally:
            self._reading.release()
        if piece is None:
            raise StopIteration
        return piece

    async def __aiter__(self) -> AsyncGenerator[Piece, None]:
        """Generate on a thread of its own, so that the loop is never waited for nor blocked."""
        import asyncio

        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Piece | BaseException | None] = asyncio.Queue()
        room = threading.Semaphore(UNREAD_PIECES)

        def send(item: Piece | BaseException | None) -> None:
            try:
                loop.call_soon_threadsafe(queue.put_nowait, item)
            except RuntimeError:  # the loop is closed
                self.cancel()

        def produce() -> None:
            try:
                for piece in self:
                    send(piece)
                    while not (
                        room.acquire(timeout=0.1) or self._request.cancelled or loop.is_closed()
                    ):
                        pass
                send(None)
            except BaseException as error:
                send(error)

        threading.Thread(target=produce, name="nopal-stream").start()
        try:
            while isinstance(item := await queue.get(), Piece):
                yield item
                room.release()
        finally:
            self.cancel()
        if item is not None:
            raise item
