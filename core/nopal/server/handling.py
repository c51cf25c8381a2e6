"""Run one request, from its upload on, for only as long as its client and the server want it."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nopal.server.admission import Ticket
from nopal.server.catalog import Catalog
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.fields import decoded, shallow_object
from nopal.server.gate import CLIENT, refusal
from nopal.server.job import Job, Work
from nopal.server.log import RECORD
from nopal.server.settings import Settings
from nopal.server.wire import Wire


class Handling(Response):
    def __init__(
        self,
        translate: Callable[[Json], Work],
        catalog: Catalog,
        settings: Settings,
        ticket: Ticket,
        stopping: asyncio.Event,
    ) -> None:
        super().__init__()
        self._translate = translate
        self._catalog = catalog
        self._settings = settings
        self._ticket = ticket
        self._stopping = stopping
        self._uploaded = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _race(self._serve(scope, receive, send), self._disconnect(receive))
        finally:
            self._ticket.leave()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        wire, body, failure, record = Wire(send, self._ticket), None, None, scope[RECORD]
        job = Job(
            self._catalog, self._settings, scope[CLIENT], record, self._ticket.enter, wire.events
        )
        try:
            with job:
                work = self._work(Request(scope, receive), job)
                body = await _race(work, self._shutdown(), self._beat(job, wire))
        except Exception as error:
            failure = Failure.of(error)
            error.__traceback__ = None  # or a cycle through these frames would keep the body
        self._ticket.pause()
        if job.framing and wire.started:
            if failure:
                record.status = failure.status
                await wire.events(job.framing, [job.framing.failure(failure)])
            await wire.line(job.framing.last_line, more=False)
        elif failure:
            await refusal(scope, failure)(scope, receive, send)
        else:
            assert body is not None
            await wire.respond(body)

    async def _work(self, request: Request, job: Job) -> Json | None:
        data = await self._upload(request)
        self._uploaded.set()
        if request.method != "POST":
            return await self._translate(request.path_params)(job)
        work = await asyncio.to_thread(lambda: self._translate(shallow_object(decoded(data))))
        data.clear()
        return await work(job)

    async def _upload(self, request: Request) -> bytearray:
        limit, seconds = self._settings.max_body, self._settings.client_timeout
        data = bytearray()
        try:
            _check_size(int(request.headers.get("content-length", 0)), limit)
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    _check_size(len(data) + len(chunk), limit)
                    self._ticket.hold(len(data) + len(chunk))
                    data += chunk
            return data
        except BaseException as error:
            data.clear()  # now, not when the traceback is collected
            if isinstance(error, TimeoutError | ClientDisconnect):
                message = f"the request body did not arrive within {seconds:g} seconds"
                raise Failure(408, message, "request_timeout") from None
            raise

    async def _disconnect(self, receive: Receive) -> None:
        await self._uploaded.wait()
        while (await receive())["type"] != "http.disconnect":
            pass

    async def _shutdown(self) -> None:
        await self._stopping.wait()
        raise Failure(503, "the server is shutting down", "shutting_down")

    async def _beat(self, job: Job, wire: Wire) -> None:
        while True:
            await asyncio.sleep(self._settings.beat_seconds)
            if wire.started and job.framing:
                await wire.line(job.framing.beat)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Failure(413, f"the request body is over {limit} bytes", "request_too_large")


async def _race(*runners: Any) -> Any:
    """The outcome of the coroutine that ends first, once the others have been cancelled."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
