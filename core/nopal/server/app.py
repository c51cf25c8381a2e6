"""The ASGI application: the routes behind the gate, and a line in the log for each request."""

import asyncio
from functools import partial
from http import HTTPMethod
from importlib.resources import files

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nopal.server.admission import Capacity, Ticket
from nopal.server.catalog import Catalog
from nopal.server.failures import Failure
from nopal.server.gate import Gate, refusal
from nopal.server.handling import Handling
from nopal.server.log import RECORD, Record
from nopal.server.routes import GET, POST, Translate
from nopal.server.settings import BODIES_AT_ONCE, Settings
from nopal.server.wire import json_response

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    # Should a model's text ever become markup, it could still run nothing and fetch nothing.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class Service:
    """The catalog's models behind `app`. Setting `stopping` ends every request with 503."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog = catalog
        self._settings = settings
        body_bytes = BODIES_AT_ONCE * settings.max_body
        self._capacity = Capacity(settings.sessions, settings.queue, body_bytes)
        self.stopping = asyncio.Event()
        self._page = {
            file.name: file.read_bytes()
            for file in files(__package__).joinpath("page").iterdir()
            if file.name.rpartition(".")[2] in _MEDIA_TYPES
        }
        keyless = [Route("/", self._root), Route("/health", self._health)]
        keyless += [Route(f"/page/{name}", partial(self._file, name)) for name in self._page]
        self._routes = keyless + [
            Route(path, partial(self._handle, translate), methods=[method])
            for method, table in (("GET", GET), ("POST", POST))
            for path, translate in table.items()
        ]
        router = Starlette(routes=self._routes, exception_handlers={HTTPException: _refuse})
        self._inner: ASGIApp = Gate(router, settings, {route.path for route in keyless})
        if settings.origins:  # outside the gate, since a browser's preflight carries no key
            self._inner = CORSMiddleware(
                self._inner, settings.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
            )

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        paths = (
            route.path_format for route in self._routes if route.path_regex.match(scope["path"])
        )
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        record = scope[RECORD] = Record(f"{method} {next(paths, '-')}")

        async def noted(message: Message) -> None:
            record.status = message.get("status", record.status)
            record.answered |= "body" in message and not message.get("more_body")
            await send(message)

        try:
            await self._inner(scope, receive, noted)
        finally:
            if scope["path"] != "/health":  # which is polled
                self._settings.log(str(record))

    async def _handle(self, translate: Translate, _: Request) -> Response:
        ticket = Ticket(self._capacity)
        return Handling(translate, self._catalog, self._settings, ticket, self.stopping)

    async def _root(self, request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            return await self._file("index.html", request)
        return PlainTextResponse("Ollama is running", headers={"Vary": "Accept"})  # its clients ask

    async def _file(self, name: str, _: Request) -> Response:
        return Response(self._page[name], 200, _PAGE_HEADERS, _MEDIA_TYPES[name.rpartition(".")[2]])

    async def _health(self, _: Request) -> Response:
        load = self._capacity
        return json_response({"status": "ok", "running": load.running, "waiting": load.waiting})


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return refusal(request.scope, Failure(error.status_code, error.detail))
