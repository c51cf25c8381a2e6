"""OpenAI's chat completions, completions, embeddings and models."""

import asyncio
import base64
import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import nopal
from nopal.graph.values import Floats
from nopal.server.choices import generating
from nopal.server.echo import Echo
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.job import Job, Work
from nopal.server.requests import Chat, Completion, Embedding, Generating
from nopal.server.shape import Shape, logprob_entries, token_bytes
from nopal.server.slots import Slot
from nopal.server.vectors import embedding

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error(failure: Failure) -> Json:
    status = failure.status
    kind = "server_error" if status >= 500 else _ERRORS.get(status, "invalid_request_error")
    details = {"message": str(failure), "type": kind, "param": failure.param, "code": failure.code}
    return {"error": details}


def chat(fields: Json) -> Work:
    return generating(Chat.of(fields), _ChatShape)


def completion(fields: Json) -> Work:
    return generating(Completion.of(fields), _TextShape)


def embeddings(fields: Json) -> Work:
    body = Embedding.of(fields)

    def encoded(vector: Floats) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def shaped(job: Job, vectors: Floats) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(vectors)
        )
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.record.prompt_tokens)
        return {"object": "list", "model": job.name, "data": data, "usage": usage}

    return embedding(body, shaped)


def models(_: Json) -> Work:
    def listed(job: Job) -> Json:
        data = [_listing(name, name, slot) for name, slot in job.catalog.served().items()]
        return {"object": "list", "data": data, "has_more": False}

    return lambda job: asyncio.to_thread(listed, job)


def model(path: Json) -> Work:
    name = path["name"]
    return lambda job: asyncio.to_thread(lambda: _listing(name, *job.catalog.pick(name)))


def _listing(id: str, name: str, slot: Slot) -> Json:
    """Anthropic's clients ask at the same path, and read `type` and `display_name`."""
    listing: Json = {"id": id, "object": "model", "created": 0, "owned_by": "nopal"}
    listing |= {"type": "model", "display_name": name}
    listing["parent"] = None if name == slot.name else slot.name
    with suppress(nopal.NopalError, OSError):  # a request for it will say what is wrong
        listing |= {"context_length": slot.context, "purpose": slot.card.purpose}
        listing["created"] = int(slot.path.stat().st_mtime)
    return listing


class _Choices(Shape):
    last_line = "data: [DONE]\n\n"
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job, body: Generating) -> None:
        self._tokenizer = job.model.tokenizer
        self._body = body
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": job.name,
        }

    def failure(self, failure: Failure) -> Json:
        return error(failure)

    def ending(self, replies: Sequence[nopal.Reply]) -> list[Json]:
        last = {"object": self.chunk_object, "choices": [], "usage": self._usage(replies)}
        return [self._head | last] if self._body.stream_options.include_usage else []

    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        choices = (self._whole(*each) for each in enumerate(replies))
        usage = self._usage(replies)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    @abstractmethod
    def _whole(self, index: int, reply: nopal.Reply) -> Json: ...

    def _chunk(self, choice: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": iter([choice]), "usage": None}

    def _usage(self, replies: Sequence[nopal.Reply]) -> Json:
        """A prompt counts once, as for the choice that had to evaluate most of it."""
        n, stats = self._body.n, [reply.stats for reply in replies]
        prompts = [stats[first : first + n] for first in range(0, len(stats), n)]
        prompt = sum(choices[0].prompt_tokens for choices in prompts)
        cached = sum(min(one.cached_tokens for one in choices) for choices in prompts)
        completion = sum(one.generated_tokens for one in stats)
        thought = sum(one.reasoning_tokens for one in stats)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }


class _ChatShape(_Choices):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, body: Generating) -> None:
        super().__init__(job, body)
        self._calls: dict[int, dict[str, int]] = {}  # for each choice, its calls' numbers by id

    def opening(self, index: int, stats: nopal.Stats, echo: Echo | None) -> list[Json]:
        return [self._chunk(_choice(index, delta={"role": "assistant", "content": ""}))]

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        if not (piece.text or piece.reasoning or piece.logprobs):
            return []
        delta = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        if piece.text or not delta:  # some clients take any content for the end of the thought
            delta["content"] = piece.text
        return [self._chunk(_choice(index, self._logprobs(piece.logprobs or None), delta=delta))]

    def call(self, index: int, delta: nopal.CallDelta) -> list[Json]:
        numbers = self._calls.setdefault(index, {})
        call: Json = {"function": {"arguments": delta.arguments}}
        if delta.id not in numbers:  # clients join every string that comes again
            call |= {"id": delta.id, "type": "function"}
            call["function"]["name"] = delta.name
        call["index"] = numbers.setdefault(delta.id, len(numbers))
        return [self._chunk(_choice(index, delta={"tool_calls": [call]}))]

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        return [self._chunk(_choice(index, None, reply.finish_reason, delta={}))]

    def _whole(self, index: int, reply: nopal.Reply) -> Json:
        logprobs = self._logprobs(reply.logprobs)
        return _choice(index, logprobs, reply.finish_reason, message=reply.message)

    def _logprobs(self, logprobs: Sequence[nopal.Logprob] | None) -> Json | None:
        return None if logprobs is None else {"content": logprob_entries(self._tokenizer, logprobs)}


class _TextShape(_Choices):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, body: Generating) -> None:
        super().__init__(job, body)
        self._echoes: dict[int, Echo] = {}
        self._offsets: Counter[int] = Counter()

    def opening(self, index: int, stats: nopal.Stats, echo: Echo | None) -> list[Json]:
        if echo is None:
            return []
        self._echoes[index], self._offsets[index] = echo, len(echo.text)
        logprobs = None if echo.logprobs is None else self._logprobs(index, (), echo)
        return [self._chunk(_choice(index, logprobs, text=echo.text))]

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        listed = self._body.stream and piece.logprobs
        logprobs = self._logprobs(index, piece.logprobs) if listed else None
        return [self._chunk(_choice(index, logprobs, text=piece.text))]

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        return [self._chunk(_choice(index, None, reply.finish_reason, text=""))]

    def _whole(self, index: int, reply: nopal.Reply) -> Json:
        echo = self._echoes.get(index)
        logprobs = None if reply.logprobs is None else self._logprobs(index, reply.logprobs, echo)
        text = (echo.text if echo else "") + reply.text
        return _choice(index, logprobs, reply.finish_reason, text=text)

    def _logprobs(
        self, index: int, generated: Sequence[nopal.Logprob], echo: Echo | None = None
    ) -> Json:
        def name(token: int) -> str:  # these are keys, so stray bytes must stay distinct
            return token_bytes(self._tokenizer, token).decode(errors="backslashreplace")

        offsets = list(echo.offsets) if echo else []
        for one in generated:
            offsets.append(self._offsets[index])
            starts = sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.piece(one.token))
            self._offsets[index] += starts
        ids = [*(echo.ids if echo else ()), *(one.token for one in generated)]
        # Nothing predicts a prompt's first token.
        scores = [None, *(echo.logprobs or ()), *generated] if echo else generated
        return {
            "tokens": map(name, ids),
            "token_logprobs": (one and one.logprob for one in scores),
            "top_logprobs": (one and {name(t): p for t, p in reversed(one.top)} for one in scores),
            "text_offset": offsets,
        }


def _choice(
    index: int, logprobs: Json | None = None, finish: str | None = None, **content: Any
) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}
