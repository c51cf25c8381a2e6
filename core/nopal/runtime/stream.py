"""A reply that is read while it is generated, with `for` or `async for`."""

import threading
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Self
from weakref import ref

from nopal.engine.job import State
from nopal.errors import NopalError
from nopal.runtime.reply import FinishReason, Piece, Reply
from nopal.runtime.request import UNREAD_PIECES, Request


class Stream:
    """An iterator of pieces. Nothing is computed until the first is asked for.

    The engine runs ahead of the reader, but the reply is only ever what has been read.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._pieces = request.pieces = deque[Piece]()
        request.reader = ref(self)
        self._reading = threading.Lock()
        self._submitted = self._cut = False
        self._text = self._thought = self._tokens = self._logprobs = 0  # how much has been read

    @property
    def reply(self) -> Reply:
        """The reply so far, which is the whole reply once the pieces have run out."""
        whole, reply = self._whole, self._request.generation.reply()
        if whole:
            return reply
        reason: FinishReason | None = "cancelled" if self._cut else None
        return replace(
            reply,
            text=reply.text[: self._text],
            reasoning=reply.reasoning[: self._thought],
            tokens=reply.tokens[: self._tokens],
            logprobs=reply.logprobs and reply.logprobs[: self._logprobs],
            stats=replace(reply.stats, generated_tokens=self._tokens),
            finish_reason=reason,
            tool_calls=[],
            parsed=None,
            stop=None,
        )

    @property
    def _whole(self) -> bool:
        return self._request.collected and not self._pieces and not self._cut

    def cancel(self) -> None:
        """End the reply, with the finish reason "cancelled". Any thread may call this."""
        self._request.cancelled = True

    def close(self) -> None:
        """Cancel, and settle `reply` now."""
        self._cut = not self._whole
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if self._reading.locked():
            raise NopalError("another thread is reading this stream")
        with self._reading:
            try:
                piece = None if self._cut else self._next()
            except BaseException:
                self.close()
                raise
            if piece is None or self._cut:  # another thread may have closed it meanwhile
                raise StopIteration
            self._text += len(piece.text)
            self._thought += len(piece.reasoning)
            self._tokens += len(piece.tokens)
            self._logprobs += len(piece.logprobs)
            return piece

    def _next(self) -> Piece | None:
        request, scheduler, pieces = self._request, self._request.scheduler, self._pieces
        if not self._submitted:
            self._submitted = True
            scheduler.submit([request])
        elif pieces and request.stopped() and request.cancelled:  # what is unread is dropped
            self._cut = True
            return None
        while not pieces:
            finished = request.state is State.FINISHED
            scheduler.attend(request, resume=request.state is State.PAUSED)
            if finished:
                break
            if not pieces:
                scheduler.wait(request.outbox)
        return pieces.popleft() if pieces else None

    async def __aiter__(self) -> AsyncGenerator[Piece, None]:
        """Read on a thread of its own, so that the loop is never waited for nor blocked."""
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
                        room.acquire(timeout=0.1) or self._request.stopped() or loop.is_closed()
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
