"""Drop the connections of clients that send no request, or read no response."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from nopal.server.settings import Settings


def watched(settings: Settings) -> type[asyncio.Protocol]:
    """uvicorn's protocol, which would wait for either for ever, with timeouts."""
    stalled: dict[Any, asyncio.TimerHandle] = {}  # by transport, the longest stalled first

    def forget(transport: asyncio.Transport) -> None:
        if timer := stalled.pop(transport, None):
            timer.cancel()

    class Connection(H11Protocol):
        _idle: asyncio.TimerHandle

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._idle = self.loop.call_later(settings.client_timeout, self._drop_if_idle)

        def on_response_complete(self) -> None:
            self._idle.cancel()
            self._idle = self.loop.call_later(settings.client_timeout, self._drop_if_idle)
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            if len(stalled) >= settings.sessions + settings.queue:  # each holds a reply
                forget(oldest := next(iter(stalled)))
                oldest.abort()
            timer = self.loop.call_later(settings.client_timeout, self.transport.abort)
            stalled[self.transport] = timer

        def resume_writing(self) -> None:
            forget(self.transport)
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            forget(self.transport)
            self._idle.cancel()
            super().connection_lost(exc)

        def _drop_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

    return Connection
