"""Listen on a socket, and stop cleanly."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

import nopal
from nopal.server.app import Service
from nopal.server.catalog import Catalog
from nopal.server.choices import WIDTH
from nopal.server.connection import watched
from nopal.server.settings import Settings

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
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._service = Service(catalog, settings)
        # Started as needed. Long embeddings, scores and loads must leave some for other requests.
        self._workers = ThreadPoolExecutor(
            settings.sessions * WIDTH + settings.queue + 4, "nopal-request"
        )
        super().__init__(
            uvicorn.Config(
                self._service.app,
                http=watched(settings),
                interface="asgi3",
                lifespan="off",
                ws="none",
                access_log=False,
                log_level="warning",
                server_header=False,
                timeout_graceful_shutdown=GRACE_SECONDS + 3,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(self._workers)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(GRACE_SECONDS, self._service.stopping.set)
        loop.call_later(GRACE_SECONDS + 1, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        """Those that remain have not read their 503."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
