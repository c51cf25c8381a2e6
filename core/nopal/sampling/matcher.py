"""The program in which llguidance runs. It is started as a script, and imports nothing of Nopal's.

llguidance cannot be interrupted, aborts when an allocation fails, overflows its stack on a deep
grammar, and has work that its own limits do not count. So one process indexes a vocabulary, and
forks a child for each grammar, whose time and memory the system limits. Where there is no fork, one
process takes grammars in turn, and is sent None between them.

A child is sent a grammar, and then lists of tokens. It answers each with ("state", error, whether
the tokens fit, whether the value is complete) and then, while the model takes its step, with
("mask", error, bits). Before either it may ask ("tokenize", bytes). A grammar that is refused, or
that was sent only to be checked, may be followed by another.
"""

import json
import mmap
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Protocol

MAX_SECONDS = 5.0  # of CPU time, which is also the most that tokens can save up
SECONDS_A_TOKEN = 0.05
MAX_BYTES = 256 << 20
# llguidance's defaults stop at a few hundred optional properties.
_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000, "step_lexer_fuel": 2_000_000}
_TOKENIZED = 1024  # bytes of a text that the grammar forces; only its first token is used


class Link(Protocol):
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...


class Pickles:
    """A link over two pipes."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink = source, sink

    def send(self, message: object) -> None:
        self._sink.write(pickle.dumps(message))
        self._sink.flush()

    def recv(self) -> Any:
        return pickle.load(self._source)


class _Dropped(BaseException):
    """The grammar is no longer wanted."""


class _Turns(Pickles):
    dropped = False

    def recv(self) -> Any:
        if self.dropped or (message := super().recv()) is None:
            self.dropped = True  # llguidance swallows what its tokenizer raises
            raise _Dropped
        return message


class _Vocabulary:
    """A tokenizer in the form that llguidance takes."""

    bos_token_id = None
    parent: Link | None = None

    def __init__(self, tokens: list[bytes], ends: list[int]) -> None:
        self.tokens, self.eos_token_id = tokens, ends[0]
        self._bytes = {piece[0]: token for token, piece in enumerate(tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        ids: list[int] = []
        if self.parent is not None:
            self.parent.send(("tokenize", data[:_TOKENIZED].decode(errors="ignore").encode()))
            ids = self.parent.recv()
        spelt = b"".join(self.tokens[token] for token in ids)
        if not data.startswith(spelt):
            ids, spelt = [], b""
        return ids + [self._bytes[byte] for byte in data[len(spelt) :] if byte in self._bytes]


def _source(llguidance: Any, grammar: str) -> str:
    """A grammar is Lark, or a JSON object with one of the keys regex, gbnf and lark."""
    match json.loads(grammar) if grammar.startswith("{") else {"lark": grammar}:
        case {"regex": regex}:
            return str(llguidance.LLMatcher.grammar_from_regex(regex))
        case {"gbnf": gbnf}:
            lark = llguidance.gbnf_to_lark.gbnf_to_lark(gbnf + "\n")
        case given:
            lark = given["lark"]
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


def _match(llguidance: Any, index: Any, parent: Link, allow: Callable[[int], object]) -> None:
    limits = llguidance.LLParserLimits(verbose_errors=False, **_LIMITS)
    while True:
        grammar, only_check = parent.recv()
        try:
            source = _source(llguidance, grammar)
        except (RecursionError, MemoryError):
            error = "it is nested too deeply"
        except Exception as problem:  # the converter raises no narrower class
            error = f"it is not valid GBNF: {problem!s:.300}"
        else:
            matcher = llguidance.LLMatcher(index, source, log_level=0, limits=limits)
            if not (error := matcher.get_error()) and not only_check:
                break
        parent.send(("state", error, False, False))
    fits = True
    while True:
        parent.send(("state", matcher.get_error(), fits, matcher.is_stopped()))
        bits = matcher.compute_bitmask()
        parent.send(("mask", matcher.get_error(), bits))
        tokens, tentative = parent.recv()
        allow(len(tokens))
        if fits := not tentative or matcher.validate_tokens(tokens) == len(tokens):
            for token in tokens:
                matcher.consume_token(token)


def _allow(tokens: int) -> None:
    left = signal.getitimer(signal.ITIMER_PROF)[0] + SECONDS_A_TOKEN * tokens
    signal.setitimer(signal.ITIMER_PROF, min(left, MAX_SECONDS))


def _limit() -> None:
    import resource

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    with suppress(OSError, ValueError):  # not Linux, or under a tighter limit already
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + MAX_BYTES,) * 2)


def _indexed(starter: Link) -> tuple[Any, _Vocabulary, Any]:
    sys.path[:], tokens, ends = starter.recv()
    import llguidance
    import llguidance.gbnf_to_lark

    vocabulary = _Vocabulary(tokens, ends)
    index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends)
    return llguidance, vocabulary, index


def take_turns() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = _Turns(sys.stdin.buffer, sys.stdout.buffer)
    try:
        llguidance, vocabulary, index = _indexed(parent)
    except Exception as error:
        return parent.send(repr(error))
    parent.send(os.getpid())
    vocabulary.parent = parent
    while True:
        with suppress(_Dropped):
            _match(llguidance, index, parent, int)
        parent.dropped = False
        parent.send(None)


def fork_for_each(descriptor: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=descriptor)
    with Connection(os.dup(descriptor)) as starter:
        try:
            llguidance, vocabulary, index = _indexed(starter)
            if os.fork():  # the process that is left is nobody's child, so nobody must wait for it
                return
        except Exception as error:
            return starter.send(repr(error))
        starter.send("")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while control.recv(1):  # each byte asks for a child, until the model is gone
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                is_child = not os.fork()
            except OSError:
                control.send(b"!")
                continue
            if is_child:
                control.close()
                theirs.close()
                _limit()
                vocabulary.parent = Connection(ours.detach())
                return _match(llguidance, index, vocabulary.parent, _allow)
            socket.send_fds(control, [b"."], [theirs.fileno()])


if __name__ == "__main__":
    try:
        fork_for_each(int(sys.argv[1])) if sys.argv[1:] else take_turns()
    finally:
        os._exit(0)
