"""What `chat` and `generate` give back."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from nopal.sampling.sampler import Logprob
from nopal.text import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class CallDelta:
    """A part of a call that is being written. The parts of one `index` add up to JSON."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Piece:
    """New thoughts, text and parts of calls, and the tokens generated since the last piece."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprob, ...] = ()
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()


@dataclass(slots=True)
class Work:
    """The fields of Stats that are counted while a reply is computed."""

    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts and times. The time that a caller spends between pieces is in none of them."""

    prompt_tokens: int
    cached_tokens: int  # those of the prompt that needed no evaluation
    generated_tokens: int
    dropped_messages: int
    prefill_seconds: float
    first_token_seconds: float  # templating, tokenizing, the prefill and the first sample
    decode_seconds: float
    decode_steps: int  # the tokens chosen after the first, an end token included
    reasoning_tokens: int = 0  # those of the generated ones that were in a thought
    drafted_tokens: int = 0  # those that speculation guessed
    accepted_tokens: int = 0  # the guesses that were right

    @property
    def prefill_rate(self) -> float:
        """Prompt tokens evaluated per second."""
        evaluated = self.prompt_tokens - self.cached_tokens
        return evaluated / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens per second after the first, with sampling and detokenizing."""
        return self.decode_steps / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, kw_only=True)
class Reply:
    """`tokens` leaves out the end token. `finish_reason` is None only while a stream runs."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] | None  # of the tokens that make up `text`
    stats: Stats
    reasoning: str = ""
    stop: str | None = None  # the stop string that ended it
    parsed: Any = None  # the value of a whole reply in JSON, or the instance of its pydantic class

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI-style message, to append to the conversation."""
        message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if not self.tool_calls:
            return message
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in self.tool_calls
        ]
        return {**message, "content": self.text or None, "tool_calls": calls}

    def __str__(self) -> str:
        return self.text
