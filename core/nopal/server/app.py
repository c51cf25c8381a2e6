"""The routes."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import nopal
from nopal.server.admission import Capacity, Ticket
from nopal.server.calls import BODIES, Catalog, prepare
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.gate import Gate
from nopal.server.job import Handling
from nopal.server.settings import BODIES_AT_ONCE, Settings
from nopal.server.wire import json_response, refusal


class Service:
    """A model and its adapters behind `app`. Setting `stopping` ends every request with 503."""

    def __init__(
        self,
        model: nopal.Model,
        settings: Settings,
        adapters: Mapping[str, nopal.Model] | None = None,
    ) -> None:
        self._catalog = Catalog(settings.name, model, adapters)
        self._settings = settings
        body_bytes = BODIES_AT_ONCE * settings.max_body
        self._capacity = Capacity(settings.sessions, settings.queue, body_bytes)
        self._started = int(time.time())
        self.stopping = asyncio.Event()
        self.app = app = FastAPI(openapi_url=None)
        for path in BODIES:
            app.add_route(path, partial(self._post, path), ["POST"])
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._one_model)
        app.get("/health")(self._health)
        for kind in (Failure, HTTPException):
            app.add_exception_handler(kind, _refuse)
        app.add_middleware(Gate, api_key=settings.api_key, origins=settings.origins)
        if settings.origins:  # outermost, since a browser's preflight carries no key
            app.add_middleware(
                CORSMiddleware,
                allow_origins=settings.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
            )

    async def _post(self, path: str, _: Request) -> Response:
        checked = partial(prepare, self._catalog, path)
        return Handling(checked, Ticket(self._capacity), self.stopping, self._settings)

    async def _health(self) -> Response:
        load = self._capacity
        return json_response({"status": "ok", "running": load.running, "waiting": load.waiting})

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": [*map(self._card, self._catalog.models)]})

    async def _one_model(self, name: str) -> Response:
        return json_response(self._card(name))

    def _card(self, name: str) -> Json:
        known, model = self._catalog.pick(name)
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "nopal"}
        parent = None if known == self._catalog.name else self._catalog.name
        return {**card, "context_length": model.context, "parent": parent}


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Failure(error.status_code, error.detail)
    return refusal(Failure.of(error))
