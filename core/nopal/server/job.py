"""What a request is given to run with, whatever its API and its transport."""

import asyncio
import hashlib
import json
import math
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self

import nopal
from nopal.server.cards import Purpose
from nopal.server.catalog import Catalog
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.log import Record
from nopal.server.requests import Body
from nopal.server.settings import Settings
from nopal.server.shape import Framing
from nopal.server.slots import Slot

Work = Callable[["Job"], Coroutine[Any, Any, Json | None]]  # the response, unless it was streamed


@dataclass(eq=False)
class Job:
    """The model that it opens stays loaded until its `with` block ends."""

    catalog: Catalog
    settings: Settings
    client: str | None = None  # stands for the API key
    record: Record = field(default_factory=Record)
    enter: Callable[[Callable[[], Awaitable[object]]], Awaitable[object]] = lambda ready: ready()
    send: Callable[[Framing, list[Json]], Awaitable[None]] | None = None

    framing: Framing | None = field(default=None, init=False)  # set if the answer is a stream
    keep_alive: float = field(default=math.inf, init=False)
    name: str = field(init=False)
    model: nopal.Model = field(init=False, repr=False)
    slot: Slot = field(init=False, repr=False)
    _holds: bool = field(default=False, init=False)

    async def hold(self, name: str, purpose: Purpose | None = None) -> Slot:
        self.name, slot = await asyncio.to_thread(self.catalog.pick, name, purpose)
        self.record.model = self.name
        self.catalog.pool.hold(slot)
        self.slot, self._holds = slot, True
        return slot

    async def open(self, body: Body, purpose: Purpose | None) -> None:
        """Wait for the request's model, and for its turn."""
        slot = await self.hold(body.model, purpose)

        async def load() -> None:
            if not slot.models:
                start = perf_counter()
                await asyncio.to_thread(self.catalog.pool.load, slot)
                self.record.load_seconds = perf_counter() - start

        await self.enter(load)
        self.model = slot.models[self.name]
        if body.num_ctx > (context := self.model.context):
            message = f"num_ctx is {body.num_ctx}, but the context holds {context}; see --context"
            raise Failure(400, message, param="num_ctx")

    def cache_options(self, body: Body) -> Json:
        """The key and the salt are hashed as a pair, so that no salt can stand for a key."""
        pair = [self.client, body.cache_salt]
        salt = hashlib.sha256(json.dumps(pair).encode()).hexdigest() if any(pair) else None
        return {"cache_salt": salt, "cache_prompt": body.cache_prompt}

    async def emit(self, events: list[Json]) -> None:
        """Send events, or drop them if the answer is not a stream. Other tasks get a turn."""
        await (self.send(self.framing, events) if self.send and self.framing else asyncio.sleep(0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._holds:
            self.catalog.pool.release(self.slot, self.keep_alive)
