"""Generate a request's choices side by side, so that they share the model's steps."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from threading import Event
from typing import Any

import nopal
from nopal.server.echo import Echo, echoed, end_logprob
from nopal.server.encoding import Json
from nopal.server.failures import Failure, naming
from nopal.server.requests import Completion, Generating
from nopal.server.shapes import Shape

WIDTH = 16  # the choices of one request that run at once
MAX_LOGPROBS = 1 << 21  # that one request may hold, with the alternatives

Emit = Callable[[list[Json]], Awaitable[None]]


class Choices:
    """`n` replies to each prompt: a conversation, or for a Completion a text or ids."""

    def __init__(
        self, model: nopal.Model, body: Generating, prompts: Sequence[Any], shape: Shape
    ) -> None:
        self._model = model
        self._body = body
        self._prompts = prompts
        self._shape = shape
        self._options = body.options(model)
        self._top: int | None = self._options.get("logprobs")
        self._cancel = Event()
        self._ids: list[list[int]] = []  # of each prompt, if they are echoed
        self._streams: dict[int, nopal.Stream] = {}
        self._echoes: dict[int, asyncio.Task[Echo]] = {}
        self._replies: dict[int, nopal.Reply] = {}
        self._held = 0

    async def run(self, emit: Emit) -> Json | None:
        """Emit the events, and return the whole response unless the request is for a stream."""
        count = len(self._prompts) * self._body.n
        indices = iter(range(count))
        try:
            await asyncio.to_thread(self._check)
            await emit([])
            async with asyncio.TaskGroup() as group:
                for _ in range(min(count, WIDTH)):
                    group.create_task(self._work(indices, emit))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._cancel.set()
        replies = [self._replies[index] for index in range(count)]
        await emit(self._shape.ending([reply.stats for reply in replies]))
        return None if self._body.stream else self._shape.response(replies)

    def _check(self) -> None:
        """Open each prompt's first choice, so that a bad one is refused before any is computed."""
        body = self._body
        for place, prompt in enumerate(self._prompts):
            if self._cancel.is_set():
                return
            with naming(f"prompt[{place}]" if len(self._prompts) > 1 else None):
                self._streams[place * body.n] = self._open(place * body.n)
            if isinstance(body, Completion) and body.echo:
                if isinstance(prompt, str):
                    prompt = self._model.tokenizer.encode(
                        prompt, eos=False, **body.encoding(prompt)
                    )
                self._ids.append(prompt)
                self._hold(len(prompt))

    def _open(self, index: int) -> nopal.Stream:
        place, choice = divmod(index, self._body.n)
        body, prompt = self._body, self._prompts[place]
        options: Json = self._options | {"seed": body.seed_of(choice)}
        if isinstance(body, Completion):
            options |= body.encoding(prompt)
            return self._model.generate(prompt, stream=True, **options)
        return self._model.chat(prompt, stream=True, **options)

    async def _work(self, indices: Iterator[int], emit: Emit) -> None:
        for index in indices:
            stream = self._streams.pop(index, None) or await asyncio.to_thread(self._open, index)
            echo = await self._echo(index // self._body.n)
            await emit(self._shape.opening(index, echo))
            async with aclosing(stream.__aiter__()) as pieces:
                async for piece in pieces:
                    self._hold(len(piece.tokens))
                    await emit(self._shape.piece(index, piece))
            reply = stream.reply
            if (
                echo
                and self._top is not None
                and reply.finish_reason == "stop"
                and not reply.tokens
            ):
                end = await asyncio.to_thread(
                    end_logprob, self._model, echo.ids, self._top, self._cancel
                )
                reply = replace(reply, logprobs=[end])
                await emit(self._shape.piece(index, nopal.Piece("", (), (end,))))
            await emit(self._shape.closing(index, reply))
            if self._body.stream:
                self._hold(-len(reply.tokens))
                reply = replace(reply, logprobs=None)
            self._replies[index] = reply

    async def _echo(self, place: int) -> Echo | None:
        if not self._ids:
            return None
        if place not in self._echoes:
            given = self._model, self._prompts[place], self._ids[place], self._top, self._cancel
            self._echoes[place] = asyncio.create_task(asyncio.to_thread(echoed, *given))
        return await self._echoes[place]

    def _hold(self, tokens: int) -> None:
        self._held += 0 if self._top is None else tokens * (1 + self._top)
        if self._held > MAX_LOGPROBS:
            message = (
                f"the response would hold over {MAX_LOGPROBS} log-probabilities, the limit; "
                "ask for fewer choices, tokens or alternatives"
            )
            raise Failure(400, message, "response_too_large", "logprobs")
