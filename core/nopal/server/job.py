"""Run one request's work, for only as long as its client and the server want it."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nopal.server.failures import Failure, json_response

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Events:
    """Server-sent events. Until they start, a failure can still have its own status."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False

    async def start(self) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    async def data(self, body: Any) -> None:
        await self.write(f"data: {json.dumps(body, separators=(',', ':'))}")

    async def write(self, line: str, more: bool = True) -> None:
        body = f"{line}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


class Job(Response):
    """The work either sends events, or returns the body of the response."""

    def __init__(
        self,
        work: Callable[[Events], Coroutine[Any, Any, Any]],
        stopping: asyncio.Event,
        keep_alive: float,
    ) -> None:
        super().__init__()
        self._work = work
        self._stopping = stopping
        self._keep_alive = keep_alive

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = Events(send)
        work = asyncio.create_task(self._work(events))
        left = asyncio.create_task(_disconnect(receive))
        tasks = [work, left, asyncio.create_task(self._stopping.wait())]
        beat = asyncio.create_task(self._beat(events))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*tasks, beat):
                task.cancel()
            await asyncio.gather(*tasks, beat, return_exceptions=True)
        if left in done:
            return
        try:
            if work not in done:
                raise Failure(503, "the server is shutting down", "shutting_down")
            response = json_response(work.result())
        except Exception as error:
            failure = Failure.of(error)
            response = failure.response()
            if events.started:
                await events.data(failure.body)
        if events.started:
            await events.write("data: [DONE]", more=False)
        else:
            await response(scope, receive, send)

    async def _beat(self, events: Events) -> None:
        while True:
            await asyncio.sleep(self._keep_alive)
            if events.started:
                await events.write(": keep-alive")


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
