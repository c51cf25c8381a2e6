"""Hold a reply to a grammar, with llguidance in a process of its own."""

import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from nopal import host
from nopal.errors import InputError
from nopal.imports import importing
from nopal.sampling.lark import value_grammar
from nopal.sampling.options import Logits
from nopal.sampling.refusals import blame, reason
from nopal.sampling.schemas import Schema
from nopal.text import Tokenizer

if TYPE_CHECKING:
    from nopal.sampling.matcher import Link

MAX_IDLE = 128  # processes that wait for a token; past that, the oldest is made again when needed
_SPECIAL = b"\xff"  # how llguidance marks a token that no text stands for


class Constraint:
    """The state of one reply within its grammar. Waiting for it holds no lock, nor the GIL."""

    def __init__(self, grammars: "Grammars", grammar: str, name: str) -> None:
        self.complete = False  # whether the value is whole and nothing may follow it
        self._grammars, self._grammar, self._name = grammars, grammar, name
        self._tokens: list[int] = []
        self._bits: bytes | None = None  # None while the mask is on its way
        self._key = object()
        weakref.finalize(self, grammars._idle.pop, self._key, None)

    def close(self) -> None:
        """End its process now, rather than when it is collected."""
        self._grammars._idle.pop(self._key, None)

    def mask(self, logits: Logits) -> Logits:
        if self._bits is None:
            self._park(self._resume())
        bits = np.frombuffer(self._bits or b"", np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        return np.where(allowed.view(bool), logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        self._advance([token], tentative=False)

    def adopt(self, tokens: Sequence[int]) -> bool:
        """Accept tokens that were chosen freely: all, or none if any does not fit."""
        return not tokens or self._advance(list(tokens), tentative=True)

    def _advance(self, tokens: list[int], *, tentative: bool) -> bool:
        link = self._resume()
        self._bits = None
        fits, self.complete = self._checked(link, (tokens, tentative))
        self._tokens += tokens if fits else []
        self._park(link)
        return bool(fits)

    def _resume(self) -> "Link":
        """Take the process, with its mask read. An interrupt then drops it, half way or not."""
        if (link := self._grammars._idle.pop(self._key, None)) is None:
            link, self._bits = self._grammars._connect(), None
            self._checked(link, (self._grammar, False))
            if self._tokens:
                self._checked(link)
                self._checked(link, (self._tokens, False))
        if self._bits is None:
            [self._bits] = self._checked(link)
        return link

    def _park(self, link: "Link") -> None:
        idle = self._grammars._idle
        idle[self._key] = link
        with suppress(KeyError):
            while len(idle) > MAX_IDLE:
                idle.popitem(last=False)

    def _checked(self, link: "Link", message: object = None) -> list[Any]:
        error, *answer = self._grammars._exchange(link, self._name, message)
        if error:
            raise InputError(f"{self._name} cannot be enforced: {reason(error)}")
        return answer


class Grammars:
    """Makes constraints for one vocabulary, which it indexes at the first need."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int], size: int) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._size = size
        self._pieces: list[bytes] = []
        self._bytes: dict[int, int] = {}
        self._matchers: Any = None
        self._idle: OrderedDict[object, Link] = OrderedDict()

    def constraint(self, grammar: str, name: str, schemas: Mapping[str, Schema]) -> Constraint:
        """If the grammar is refused, one of the `schemas` in it is blamed, or else `name`."""
        link = self._connect()
        whole, _, complete = self._exchange(link, name, (grammar, False))
        if not whole:
            constraint = Constraint(self, grammar, name)
            constraint.complete = complete
            constraint._park(link)
            return constraint

        def refusal(schema: Schema) -> str:
            error = self._exchange(link, name, (value_grammar(schema), True))[0]
            return str(error).partition("\n   2 |")[0]

        for owner, schema in schemas.items():
            if error := refusal(schema):
                cause = None
                with suppress(InputError):  # the search shares the grammar's time
                    cause = blame(schema, error, refusal)
                raise InputError(
                    f"{owner}: the schema cannot be enforced: {cause or reason(error)}"
                )
        raise InputError(f"{name} cannot be enforced: {reason(whole, lines=not schemas)}")

    def tokenize(self, text: str) -> list[int]:
        """Ids that spell exactly this text from the middle of a reply: no BOS, no added space.

        A constraint must have been made.
        """
        data = text.encode()
        for lead in ("", "\n"):
            ids, tail = self._tokenizer.encode(lead + text, bos=False), b""
            for start in reversed(range(len(ids))):
                tail = self._pieces[ids[start]] + tail
                if tail == data:
                    return ids[start:]
        return [self._bytes[byte] for byte in data if byte in self._bytes]

    def _connect(self) -> "Link":
        if self._matchers is None:  # no lock: two threads at worst both start one
            with importing:
                from nopal.sampling.matchers import Matchers

                start: Any = (
                    Matchers if host.FORKS else import_module("nopal.sampling.spawned").Spawned
                )
            ends = sorted(self._end_tokens) or [self._size]  # it needs one, chosen or not
            pieces = list(map(self._piece, range(max(self._size, ends[-1] + 1))))
            self._bytes = {piece[0]: id for id, piece in enumerate(pieces) if len(piece) == 1}
            self._pieces, self._matchers = pieces, start(pieces, ends)
        link: Link = self._matchers.connect()
        return link

    def _piece(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        if token < min(self._size, tokenizer.vocab_size) and token not in self._end_tokens:
            piece = tokenizer.piece(token)
            if piece and _SPECIAL not in piece and not tokenizer.is_control(token):
                return piece
        return _SPECIAL + b"<%d>" % token

    def _exchange(self, link: "Link", name: str, message: object) -> list[Any]:
        """Send the message, if there is one, and return the next answer."""
        try:
            if message is not None:
                link.send(message)
            while (answer := link.recv())[0] == "tokenize":
                link.send(self.tokenize(answer[1].decode()))
        except (EOFError, OSError):
            from nopal.sampling.matcher import MAX_BYTES, MAX_SECONDS  # loaded with Matchers

            raise InputError(
                f"{name} cannot be enforced: it is too large, too deep or too ambiguous for the "
                f"limit of {MAX_SECONDS:g} s of CPU time and {MAX_BYTES >> 20} MiB"
            ) from None
        return list(answer[1:])
