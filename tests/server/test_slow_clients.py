"""Clients that stop sending or reading hold nothing that others wait for."""

import json
import select
from contextlib import ExitStack, suppress

import pytest

from nopal.server import choices
from nopal.server.admission import SMALL_BODY
from nopal.server.failures import Failure
from nopal.server.settings import BODIES_AT_ONCE
from scripted import endless, user
from served import serving, until

CHAT = "/v1/chat/completions"
SHORT = {"messages": user("Hi"), "max_tokens": 1}
DONE = b"data: [DONE]\n\n\r\n0\r\n\r\n"


@pytest.fixture
def long(model):
    """A stream of more bytes than the sockets hold."""
    wordy = {"logprobs": True, "top_logprobs": 20, "logit_bias": endless(model)}
    return {**SHORT, **wordy, "stream": True, "max_tokens": 300, "seed": 1}


def stall(server, request):
    client = server.post(CHAT, json.dumps(request).encode())
    assert select.select([client], [], [], 30)[0]
    server.wait_for(running=0)
    return client


def rest(client):
    """All that comes, until the stream ends or the connection does."""
    data = bytearray()
    with client, suppress(ConnectionResetError):
        while not data.endswith(DONE) and (more := client.recv(1 << 16)):
            data += more
    return bytes(data)


def test_a_reader_that_stalls_gives_up_its_place_and_later_gets_its_whole_reply(model, long):
    with serving(model, sessions=1, queue=0) as server:
        client = stall(server, long)
        assert server.ask("POST", CHAT, SHORT)[0] == 200
        lines = [line[6:] for line in rest(client).split(b"\n") if line.startswith(b"data: {")]
    text = "".join(json.loads(line)["choices"][0]["delta"].get("content", "") for line in lines)
    assert text == model.chat(user("Hi"), seed=1, max_tokens=300, logit_bias=endless(model)).text


def test_of_too_many_stalled_readers_the_oldest_is_dropped(model, long):
    with serving(model, sessions=1, queue=0) as server:
        first, second = stall(server, long), stall(server, long)
        assert (rest(first).endswith(DONE), rest(second).endswith(DONE)) == (False, True)


@pytest.mark.parametrize("stream", [True, False])
def test_a_reader_that_stalls_for_too_long_is_dropped(model, long, stream):
    with (
        serving(model, client_timeout=0.3) as server,
        stall(server, long | {"stream": stream}) as c,
    ):

        def reset():
            try:
                c.send(b"\n")
            except ConnectionError:
                return True
            return False

        until(reset)
        assert server.ask("POST", CHAT, SHORT)[0] == 200


def test_a_request_that_never_arrives_times_out(model):
    with serving(model, client_timeout=0.3) as server:
        silent, headless = server.connect(), server.connect()
        headless.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: ")
        assert rest(server.post(CHAT, b"{    }", missing=1)).startswith(b"HTTP/1.1 408 ")
        assert rest(silent) == rest(headless) == b""


def test_unfinished_bodies_share_a_budget_that_small_requests_do_not_need(model):
    size = 16 * SMALL_BODY
    large = json.dumps(SHORT).encode().ljust(size)
    with serving(model, max_body=size) as server:
        with ExitStack() as stack:
            uploads = [
                stack.enter_context(server.post(CHAT, large, missing=1))
                for _ in range(BODIES_AT_ONCE + 1)
            ]
            refused = select.select(uploads, [], [], 30)[0]
            assert refused[0].recv(4096).startswith(b"HTTP/1.1 429 ")
            assert server.ask("POST", CHAT, SHORT)[0] == 200
        until(lambda: server.ask("POST", CHAT, large)[0] == 200)
        statuses = [server.ask("POST", CHAT, large)[0] for _ in range(BODIES_AT_ONCE + 1)]
        assert set(statuses) == {200}


def test_a_response_holds_only_so_many_logprobs(call, long, monkeypatch):
    monkeypatch.setattr(choices, "MAX_LOGPROBS", 2 * 5 * 21)
    assert len(call("chat/completions", **long | {"max_tokens": 5}, n=2)["choices"]) == 2
    with pytest.raises(Failure, match="over 210 log-probabilities"):
        call("chat/completions", **long | {"max_tokens": 5}, n=3)
