"""A grammar runs in a process of its own, within limits that the system enforces."""

import gc
import json
import os
import select
import signal
import socket
import struct
import sys
import threading

import numpy as np
import pytest

import nopal
from nopal import host
from nopal.sampling import grammar, matcher
from nopal.sampling.formats import read_format
from nopal.sampling.grammar import Grammars
from nopal.testing import tiny_model

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and /proc")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return nopal.load_tokenizer(tiny_model("llama").write(tmp_path_factory.mktemp("m") / "m.gguf"))


@pytest.fixture(params=["forked", "spawned"][not host.FORKS :])
def grammars(tokenizer, request, monkeypatch):
    monkeypatch.setattr(host, "FORKS", request.param == "forked")
    return Grammars(tokenizer, [tokenizer.eos_id], tokenizer.vocab_size)


def made(grammars, **shape):
    return grammars.constraint(read_format(shape).grammar, "it", {})


def written(constraint, tokenizer, most=20):
    """What a model that prefers low ids would write."""
    logits, ids = -np.arange(tokenizer.vocab_size, dtype=np.float32), []
    while not constraint.complete and len(ids) < most:
        ids.append(int(constraint.mask(logits).argmax()))
        constraint.accept(ids[-1])
    return b"".join(map(tokenizer.piece, ids)).decode()


def alternatives(count):
    """Each `anyOf` doubles what the `allOf` must spell out."""
    either = [[{"required": [f"{key}{n}"]} for key in "ab"] for n in range(count)]
    return {"type": "object", "allOf": [{"anyOf": pair} for pair in either]}


WIDE = "(?i)" + r"\pL" * 21_000


@pytest.mark.skipif(sys.platform == "darwin", reason="it has no limit on memory")
@pytest.mark.parametrize(
    "shape",
    [
        {"type": "regex", "regex": "((a{1000}){1000}){1000}"},
        {"type": "json_schema", "schema": {"type": "string", "pattern": WIDE}},
        {"type": "json_schema", "schema": alternatives(40)},
        {"type": "grammar", "grammar": 'root ::= b{1000}\nb ::= c{1000}\nc ::= "a"{1000}'},
    ],
    ids=lambda shape: json.dumps(shape)[10:70],
)
def test_a_costly_grammar_is_refused_and_its_neighbour_goes_on(grammars, tokenizer, shape):
    neighbour = made(grammars, type="regex", regex="[x-z]{3}")
    with pytest.raises(nopal.InputError, match="too large"):
        written(made(grammars, **shape), tokenizer)
    assert written(neighbour, tokenizer) == "xxx"


@linux
def test_the_system_limits_time_and_memory():
    """With less time than the real limit, so that the test is quick."""

    def ending(work):
        if not (child := os.fork()):
            try:
                matcher.MAX_SECONDS = 0.2
                matcher._limit()
                work()
            except MemoryError:
                os._exit(7)
            finally:
                os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert ending(lambda: sum(range(1 << 32))) == -signal.SIGPROF
    assert ending(lambda: bytes(2 * matcher.MAX_BYTES)) == 7
    assert ending(lambda: bytes(matcher.MAX_BYTES // 2)) == 0


def test_replies_past_the_number_of_processes_keep_their_places(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_IDLE", 2)
    patterns = {f"{n}[a-c]{{2}}[x-z]{n}": f"{n}aax{n}" for n in range(5)}
    constraints = [made(grammars, type="regex", regex=pattern) for pattern in patterns]
    turns = [[written(each, tokenizer, 1) for each in constraints] for _ in range(5)]
    assert ["".join(text) for text in zip(*turns, strict=True)] == list(patterns.values())
    assert len(grammars._idle) == 2


def test_an_interrupt_half_way_loses_nothing(grammars, tokenizer, monkeypatch):
    constraint = made(grammars, type="regex", regex="[a-c]forced[x-z]")
    assert written(constraint, tokenizer, 1) == "a"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(grammars, "tokenize", lambda _: signal.default_int_handler(2, None))
        written(constraint, tokenizer)
    assert written(constraint, tokenizer) == "forcedx"


def test_a_long_forced_text_is_written_whole(grammars, tokenizer):
    text = "a🦙" * 210
    assert written(made(grammars, type="choice", choices=[text]), tokenizer, 9999).lstrip() == text


def test_threads_each_get_a_process(grammars, tokenizer):
    found = {}

    def write(n):
        found[n] = written(made(grammars, type="regex", regex=f"[a-c]{{{n}}}"), tokenizer)

    write(1)
    threads = [threading.Thread(target=write, args=(n,)) for n in range(2, 10)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert found == {n: "a" * n for n in range(1, 10)}


def test_one_grammar_follows_another_that_was_dropped_half_way(grammars, tokenizer):
    for letter in "abc":
        assert written(made(grammars, type="regex", regex=f"{letter}forced.*"), tokenizer, 1)
        assert written(made(grammars, type="regex", regex="[x-z]{2}"), tokenizer) == "xx"
    assert len(getattr(grammars._matchers, "_spare", "1")) == 1


def parent_of(constraint):
    """A descriptor for the process that forked the constraint's."""
    link = constraint._grammars._idle[constraint._key]
    with socket.socket(fileno=os.dup(link.fileno())) as end:
        maker = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return os.pidfd_open(struct.unpack("3i", maker)[0])


@linux
def test_the_vocabularys_process_comes_back_if_killed_and_ends_with_the_model(tokenizer):
    grammars = Grammars(tokenizer, [tokenizer.eos_id], tokenizer.vocab_size)
    first = parent_of(made(grammars, type="regex", regex="a"))
    signal.pidfd_send_signal(first, signal.SIGKILL)
    assert select.select([first], [], [], 60)[0]
    constraint = made(grammars, type="regex", regex="b")
    second = parent_of(constraint)
    assert written(constraint, tokenizer) == "b"
    del grammars, constraint
    gc.collect()
    assert select.select([second], [], [], 60)[0]
    os.close(first), os.close(second)
