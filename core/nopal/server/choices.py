"""Generate a request's choices side by side, so that they share the model's steps."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from threading import Event

import nopal
from nopal.server.echo import Echo, echoed, end_logprob
from nopal.server.encoding import Json
from nopal.server.failures import Failure, naming
from nopal.server.job import Job, Work
from nopal.server.requests import Chat, Completion, Generating
from nopal.server.shape import Shape

WIDTH = 16  # the choices of one request that run at once
MAX_LOGPROBS = 1 << 21  # that one request may hold, with the alternatives


def generating(body: Generating, shaped: Callable[[Job, Generating], Shape]) -> Work:
    async def work(job: Job) -> Json | None:
        await job.open(body, "completion")
        shape = shaped(job, body)
        job.framing = shape if body.stream else None
        return await Choices(job, body, shape).run()

    return work


def counting(body: Chat, shaped: Callable[[int], Json]) -> Work:
    """Count the tokens of the prompt, which may be more than the context holds."""

    def count(job: Job) -> int:
        options = body.options(job.model, job.settings)
        if options.get("tool_choice") == "none":
            options["tools"] = None
        names = ("tools", "think", "template_options", "continue_final_message")
        writing = {name: options[name] for name in names if name in options}
        return len(job.model.chat_tokens(body.messages, **writing))

    async def work(job: Job) -> Json:
        await job.open(body, "completion")
        job.record.prompt_tokens = await asyncio.to_thread(count, job)
        return shaped(job.record.prompt_tokens)

    return work


class Choices:
    """`n` replies to each prompt: a conversation, or for a Completion a text or ids."""

    def __init__(self, job: Job, body: Generating, shape: Shape) -> None:
        self._job = job
        self._model = job.model
        self._body = body
        self._prompts = body.prompts()
        self._shape = shape
        self._options: Json = {}
        self._top = body.alternatives()
        self._cache = job.cache_options(body)
        self._cancel = Event()
        self._scoring = self._cache | {"cancel": self._cancel}
        self._ids: list[list[int]] = []  # of each prompt, if they are echoed
        self._streams: dict[int, nopal.Stream] = {}
        self._echoes: dict[int, asyncio.Task[Echo]] = {}
        self._replies: dict[int, nopal.Reply] = {}
        self._held = 0

    async def run(self) -> Json | None:
        """Emit the events, and return the whole response unless the request is for a stream."""
        count = len(self._prompts) * self._body.n
        indices = iter(range(count))
        try:
            await asyncio.to_thread(self._check)
            await self._job.emit([])
            async with asyncio.TaskGroup() as group:
                for _ in range(min(count, WIDTH)):
                    group.create_task(self._work(indices))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._cancel.set()
        replies = [self._replies[index] for index in range(count)]
        await self._job.emit(self._shape.ending(replies))
        return None if self._body.stream else self._shape.response(replies)

    def _check(self) -> None:
        """Open each prompt's first choice, so that a bad one is refused before any is computed."""
        body = self._body
        self._options = body.options(self._model, self._job.settings) | self._cache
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

    async def _work(self, indices: Iterator[int]) -> None:
        for index in indices:
            stream = self._streams.pop(index, None) or await asyncio.to_thread(self._open, index)
            echo = await self._echo(index // self._body.n)
            await self._job.emit(self._shape.opening(index, stream.reply.stats, echo))
            try:
                async with aclosing(stream.__aiter__()) as pieces:
                    async for piece in pieces:
                        self._hold(len(piece.tokens))
                        events = self._shape.piece(index, piece)
                        for delta in piece.calls:
                            events += self._shape.call(index, delta)
                        await self._job.emit(events)
            finally:
                self._job.record.add(stream.reply.stats, first=index % self._body.n == 0)
            reply = stream.reply
            if (
                echo
                and self._top is not None
                and reply.finish_reason == "stop"
                and not reply.tokens
            ):
                end = await asyncio.to_thread(
                    end_logprob, self._model, echo.ids, self._top, self._scoring
                )
                reply = replace(reply, logprobs=[end])
                await self._job.emit(self._shape.piece(index, nopal.Piece("", (), (end,))))
            events = self._shape.closing(index, reply)
            if self._body.stream:
                self._hold(-len(reply.tokens))
                reply = replace(reply, logprobs=None)
            self._replies[index] = reply
            if self._body.stream and len(self._replies) == len(self._prompts) * self._body.n:
                self._job.record.answered = True  # a client may leave at its last event
            await self._job.emit(events)

    async def _echo(self, place: int) -> Echo | None:
        if not self._ids:
            return None
        if place not in self._echoes:
            given = self._model, self._prompts[place], self._ids[place], self._top, self._scoring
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
