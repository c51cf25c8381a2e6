"""Write responses and streams of events, a block at a time."""

import asyncio

from starlette.responses import Response
from starlette.types import Send

from nopal.server.admission import Ticket
from nopal.server.encoding import Json, blocks, whole
from nopal.server.shape import Framing

STALL_SECONDS = 0.1  # a write that waits this long gives up its request's place

_EVENT_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_FAILURE_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def json_response(body: Json, status: int = 200) -> Response:
    return Response(whole(body), status, _FAILURE_HEADERS.get(status), "application/json")


class Wire:
    """One response. Until it has started, a failure can still have its own status."""

    def __init__(self, send: Send, ticket: Ticket) -> None:
        self._send = send
        self._ticket = ticket
        self._writing = asyncio.Lock()
        self.started = False

    async def respond(self, body: Json) -> None:
        for block, more in blocks(body):
            length = [] if more else [(b"content-length", b"%d" % len(block))]
            await self._start([(b"content-type", b"application/json"), *length])
            await self._write(block, more)

    async def events(self, framing: Framing, events: list[Json]) -> None:
        async with self._writing:
            await self._start([(b"content-type", framing.media_type), *_EVENT_HEADERS])
            for event in events:
                for block, _ in blocks(event, *framing.around(event)):
                    await self._write(block)

    async def line(self, text: str, more: bool = True) -> None:
        async with self._writing:
            await self._write(text.encode(), more)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, more: bool = True) -> None:
        """While the client does not read, its streams stand still and another request runs."""
        ran = self._ticket.running
        stall = asyncio.get_running_loop().call_later(STALL_SECONDS, self._ticket.pause)
        try:
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        finally:
            stall.cancel()
        if ran:
            await self._ticket.resume()
        await asyncio.sleep(0)
