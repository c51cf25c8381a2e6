"""The routes."""

import asyncio
import base64
import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import nopal
from nopal.server import requests, shapes
from nopal.server.failures import Failure, json_response
from nopal.server.gate import Gate
from nopal.server.job import Events, Job
from nopal.server.pool import Pool
from nopal.server.shapes import Json


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    api_key: str | None = None
    origins: Sequence[str] = ()
    sessions: int = 4
    queue: int = 64
    max_body: int = 8 << 20
    keep_alive: float = 5.0


class Service:
    """One model behind `app`. Setting `stopping` ends every request with 503."""

    def __init__(self, model: nopal.Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._pool = Pool(model, settings.sessions, settings.queue)
        self._started = int(time.time())
        self.stopping = asyncio.Event()
        self.app = app = FastAPI(openapi_url=None)
        app.post("/v1/chat/completions")(self._chat)
        app.post("/v1/completions")(self._completions)
        app.post("/v1/embeddings")(self._embeddings)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._one_model)
        app.get("/health")(self._health)
        for kind in (Failure, HTTPException):
            app.add_exception_handler(kind, lambda _, error: Failure.of(error).response())
        app.add_middleware(Gate, api_key=settings.api_key, origins=settings.origins)
        if settings.origins:  # outermost, since a browser's preflight carries no key
            app.add_middleware(
                CORSMiddleware,
                allow_origins=settings.origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
            )

    async def _health(self) -> Response:
        pool = self._pool
        return json_response({"status": "ok", "running": pool.running, "waiting": pool.waiting})

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": [self._card(self._settings.name)]})

    async def _one_model(self, name: str) -> Response:
        return json_response(self._card(name))

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "nopal"}
        return {**card, "context_length": self._model.context}

    async def _chat(self, request: Request) -> Response:
        body = await requests.Chat.read(request, self._settings.max_body)
        shape = shapes.ChatShape(self._settings.name, self._model.tokenizer, body.logprobs)
        return self._job(partial(self._reply, nopal.Session.chat, [body.messages], body, shape))

    async def _completions(self, request: Request) -> Response:
        body = await requests.Completion.read(request, self._settings.max_body)
        prompts = requests.batch(body.prompt, "prompt", requests.MAX_CHOICES // body.n)
        logprobs = body.logprobs is not None
        shape = shapes.TextShape(self._settings.name, self._model.tokenizer, logprobs)
        return self._job(partial(self._reply, nopal.Session.generate, prompts, body, shape))

    async def _embeddings(self, request: Request) -> Response:
        body = await requests.Embedding.read(request, self._settings.max_body)
        return self._job(lambda _: self._embed(body))

    def _job(self, work: Callable[[Events], Any]) -> Job:
        return Job(work, self.stopping, self._settings.keep_alive)

    async def _reply(
        self,
        method: Callable[..., Any],
        prompts: Sequence[Any],
        body: requests.Generating,
        shape: shapes.Shape,
        events: Events,
    ) -> Json | None:
        async def send(choices: list[Json]) -> None:
            for choice in choices:
                await events.data(shape.chunk([choice]))

        replies: list[nopal.Reply] = []
        async with self._pool.turn():
            for index in range(len(prompts) * body.n):
                prompt, options = prompts[index // body.n], body.options(index % body.n)
                with self._pool.session(_outline(prompt)) as session:
                    stream: nopal.Stream = await asyncio.to_thread(
                        method, session, prompt, stream=True, **options
                    )
                    if body.stream:
                        await events.start()
                        await send(shape.opening(index))
                    with stream:
                        async with aclosing(stream.__aiter__()) as pieces:
                            async for piece in pieces:
                                if body.stream:
                                    await send([shape.piece(index, piece)])
                replies.append(stream.reply)
                if body.stream:
                    await send(shape.closing(index, replies[-1]))
        usage = shapes.usage(replies, body.n)
        if not body.stream:
            return shape.response([shape.whole(*each) for each in enumerate(replies)], usage)
        if body.stream_options.include_usage:
            await events.data(shape.chunk([], usage))
        return None

    async def _embed(self, body: requests.Embedding) -> Json:
        def embed(text: str | list[int]) -> tuple[int, Any]:
            ids = self._model.tokenizer.encode(text) if isinstance(text, str) and text else text
            (vector,) = self._model.embed([ids], pooling=body.pooling, cancel=cancel)
            if body.dimensions not in (None, len(vector)):
                message = f"this model's embeddings have {len(vector)} dimensions"
                raise Failure(400, message, param="dimensions")
            if body.encoding_format == "float":
                return len(ids), vector.tolist()
            return len(ids), base64.b64encode(vector.astype("<f4").tobytes()).decode()

        texts = requests.batch(body.input, "input", requests.MAX_INPUTS)
        cancel = threading.Event()
        async with self._pool.turn():
            try:
                results = await asyncio.to_thread(lambda: [embed(text) for text in texts])
            finally:
                cancel.set()
        tokens = sum(count for count, _ in results)
        return {
            "object": "list",
            "model": self._settings.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, (_, vector) in enumerate(results)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _outline(prompt: Any) -> str:
    """A string that grows at its end as a conversation does."""
    return prompt if isinstance(prompt, str) else json.dumps(prompt, sort_keys=True)[:-1]
