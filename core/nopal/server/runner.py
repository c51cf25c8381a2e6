"""Listen on a socket, and stop cleanly."""

import asyncio
import socket

import uvicorn

import nopal
from nopal.server.app import Service, Settings

GRACE_SECONDS = 2  # for the requests in progress when a signal comes


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise nopal.NopalError(f"cannot listen on {host} port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    return listener


class Server(uvicorn.Server):
    def __init__(self, model: nopal.Model, settings: Settings) -> None:
        self._service = Service(model, settings)
        super().__init__(
            uvicorn.Config(
                self._service.app,
                lifespan="off",
                ws="none",
                log_level="warning",
                server_header=False,
                timeout_graceful_shutdown=GRACE_SECONDS + 3,
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._service.stopping.set)
        await super().shutdown(sockets)
