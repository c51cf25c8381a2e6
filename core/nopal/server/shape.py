"""What an API implements to write a reply: a view of the one stream of events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import nopal
from nopal.server.echo import Echo
from nopal.server.encoding import Json
from nopal.server.failures import Failure


class Framing(ABC):
    """How a stream is written. Unless a subclass says otherwise, as server-sent events."""

    media_type: ClassVar[bytes] = b"text/event-stream; charset=utf-8"
    beat: ClassVar[str] = ": keep-alive\n\n"  # keeps a quiet connection open
    last_line: ClassVar[str] = ""

    def around(self, event: Json) -> tuple[str, str]:
        return f"event: {event['type']}\ndata: " if "type" in event else "data: ", "\n\n"

    @abstractmethod
    def failure(self, failure: Failure) -> Json:
        """The event that ends a stream which has failed."""


class Shape(Framing):
    """One response. Each method gives the events to send, and `index` numbers the choices."""

    def opening(self, index: int, stats: nopal.Stats, echo: Echo | None) -> list[Json]:
        return []

    @abstractmethod
    def piece(self, index: int, piece: nopal.Piece) -> list[Json]: ...

    def call(self, index: int, delta: nopal.CallDelta) -> list[Json]:
        return []

    @abstractmethod
    def closing(self, index: int, reply: nopal.Reply) -> list[Json]: ...

    def ending(self, replies: Sequence[nopal.Reply]) -> list[Json]:
        return []

    @abstractmethod
    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        """The body that is sent in place of the events, which have been made and dropped."""


def token_bytes(tokenizer: nopal.Tokenizer, token: int) -> bytes:
    return tokenizer.piece(token) or tokenizer.token(token).encode()


def logprob_entries(
    tokenizer: nopal.Tokenizer, logprobs: Sequence[nopal.Logprob]
) -> Iterator[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = token_bytes(tokenizer, token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    for one in logprobs:
        yield {**entry(one.token, one.logprob), "top_logprobs": [entry(*top) for top in one.top]}
