"""Replies in the shapes of OpenAI's responses."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import nopal

Json = dict[str, Any]


class Shape(ABC):
    """One response. A method that is given `index` makes an entry of its `choices`."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: nopal.Tokenizer, logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = logprobs
        self._offsets: Counter[int] = Counter()
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def response(self, choices: list[Json], usage: Json) -> Json:
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage}

    def chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices, "usage": usage}

    def opening(self, index: int) -> list[Json]:
        return []

    @abstractmethod
    def piece(self, index: int, piece: nopal.Piece) -> Json: ...
    @abstractmethod
    def closing(self, index: int, reply: nopal.Reply) -> list[Json]: ...
    @abstractmethod
    def whole(self, index: int, reply: nopal.Reply) -> Json: ...
    @abstractmethod
    def _logprobs(self, index: int, logprobs: Sequence[nopal.Logprob]) -> Json: ...

    def _choice(
        self,
        index: int,
        logprobs: Sequence[nopal.Logprob] | None = None,
        finish: str | None = None,
        **content: Any,
    ) -> Json:
        wanted = self._with_logprobs and logprobs is not None
        listed = self._logprobs(index, logprobs or ()) if wanted else None
        return {"index": index, **content, "logprobs": listed, "finish_reason": finish}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.piece(token) or self._tokenizer.token(token).encode()


class ChatShape(Shape):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> list[Json]:
        return [self._choice(index, delta={"role": "assistant", "content": ""})]

    def piece(self, index: int, piece: nopal.Piece) -> Json:
        return self._choice(index, piece.logprobs, delta={"content": piece.text})

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        calls = [
            self._choice(index, delta={"tool_calls": [{"index": place, **call}]})
            for place, call in enumerate(reply.message.get("tool_calls", ()))
        ]
        return [*calls, self._choice(index, finish=reply.finish_reason, delta={})]

    def whole(self, index: int, reply: nopal.Reply) -> Json:
        return self._choice(index, reply.logprobs, reply.finish_reason, message=reply.message)

    def _logprobs(self, index: int, logprobs: Sequence[nopal.Logprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        content = [
            {**entry(one.token, one.logprob), "top_logprobs": [entry(*top) for top in one.top]}
            for one in logprobs
        ]
        return {"content": content}


class TextShape(Shape):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def piece(self, index: int, piece: nopal.Piece) -> Json:
        return self._choice(index, piece.logprobs, text=piece.text)

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        return [self._choice(index, finish=reply.finish_reason, text="")]

    def whole(self, index: int, reply: nopal.Reply) -> Json:
        return self._choice(index, reply.logprobs, reply.finish_reason, text=reply.text)

    def _logprobs(self, index: int, logprobs: Sequence[nopal.Logprob]) -> Json:
        def name(token: int) -> str:  # these are keys, so stray bytes must stay distinct
            return self._bytes(token).decode(errors="backslashreplace")

        offsets = []
        for one in logprobs:
            offsets.append(self._offsets[index])
            starts = sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.piece(one.token))
            self._offsets[index] += starts
        return {
            "tokens": [name(one.token) for one in logprobs],
            "token_logprobs": [one.logprob for one in logprobs],
            "top_logprobs": [{name(t): p for t, p in reversed(one.top)} for one in logprobs],
            "text_offset": offsets,
        }


def usage(replies: Sequence[nopal.Reply], per_prompt: int) -> Json:
    """A prompt counts once, however many replies it has."""
    prompts = [reply.stats for reply in replies[::per_prompt]]
    prompt = sum(stats.prompt_tokens for stats in prompts)
    completion = sum(reply.stats.generated_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
    }
