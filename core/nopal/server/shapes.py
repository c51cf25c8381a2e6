"""Replies in the shapes of OpenAI's completions and chat completions."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import nopal
from nopal.server.echo import Echo
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.requests import Generating


class Shape(ABC):
    """One response, whole or as events. `index` numbers its choices."""

    last_line: ClassVar[str] = "data: [DONE]\n\n"

    @abstractmethod
    def opening(self, index: int, echo: Echo | None) -> list[Json]: ...
    @abstractmethod
    def piece(self, index: int, piece: nopal.Piece) -> list[Json]: ...
    @abstractmethod
    def closing(self, index: int, reply: nopal.Reply) -> list[Json]: ...
    @abstractmethod
    def ending(self, stats: Sequence[nopal.Stats]) -> list[Json]: ...
    @abstractmethod
    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        """The body that is sent in place of the events, which have been made and dropped."""

    def failure(self, failure: Failure) -> Json:
        return failure.body


class _Choices(Shape):
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: nopal.Tokenizer, body: Generating) -> None:
        self._tokenizer = tokenizer
        self._body = body
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def ending(self, stats: Sequence[nopal.Stats]) -> list[Json]:
        last = {"object": self.chunk_object, "choices": [], "usage": self._usage(stats)}
        return [self._head | last] if self._body.stream_options.include_usage else []

    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        choices = (self._whole(*each) for each in enumerate(replies))
        usage = self._usage([reply.stats for reply in replies])
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    @abstractmethod
    def _whole(self, index: int, reply: nopal.Reply) -> Json: ...

    def _chunk(self, choice: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": iter([choice]), "usage": None}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.piece(token) or self._tokenizer.token(token).encode()

    def _usage(self, stats: Sequence[nopal.Stats]) -> Json:
        """A prompt counts once, as for the choice that had to evaluate most of it."""
        n = self._body.n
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


class ChatShape(_Choices):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int, echo: Echo | None) -> list[Json]:
        return [self._chunk(_choice(index, delta={"role": "assistant", "content": ""}))]

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        delta = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        if piece.text or not delta:  # some clients take any content for the end of the thought
            delta["content"] = piece.text
        return [self._chunk(_choice(index, self._logprobs(piece.logprobs or None), delta=delta))]

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        calls = [
            _choice(index, delta={"tool_calls": [{"index": place, **call}]})
            for place, call in enumerate(reply.message.get("tool_calls", ()))
        ]
        return [*map(self._chunk, [*calls, _choice(index, None, reply.finish_reason, delta={})])]

    def _whole(self, index: int, reply: nopal.Reply) -> Json:
        logprobs = self._logprobs(reply.logprobs)
        return _choice(index, logprobs, reply.finish_reason, message=reply.message)

    def _logprobs(self, logprobs: Sequence[nopal.Logprob] | None) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            data = self._bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        if logprobs is None:
            return None
        content = (
            {**entry(one.token, one.logprob), "top_logprobs": [entry(*top) for top in one.top]}
            for one in logprobs
        )
        return {"content": content}


class TextShape(_Choices):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: nopal.Tokenizer, body: Generating) -> None:
        super().__init__(model, tokenizer, body)
        self._echoes: dict[int, Echo] = {}
        self._offsets: Counter[int] = Counter()

    def opening(self, index: int, echo: Echo | None) -> list[Json]:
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
            return self._bytes(token).decode(errors="backslashreplace")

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
