import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing

import openai
import pytest

import nopal
from nopal.server.runner import listen
from scripted import chatml_file, endless
from served import Address, Steered, generating, pausing, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions
SHORT = {"prompt": "Hi", "max_tokens": 2}
NOPAL = [sys.executable, "-c", "from nopal.cli import main; main()"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf", context=1 << 17)
    with nopal.load(path, threads=1, context=1 << 17) as model:
        yield model


@pytest.fixture
def held(model):
    """The model, but no reply gets its first token until `release` is set."""
    entered, release = threading.Event(), threading.Event()
    steered = Steered(model, lambda: pausing(lambda: (entered.set(), release.wait(30))))
    steered.entered, steered.release = entered, release
    yield steered
    release.set()


def test_a_key_is_required_for_all_but_health(model):
    with serving(model, api_keys=["secret"]) as server:
        assert server.client("secret").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client("secre").models.list()
        assert server.ask("POST", "/v1/completions", SHORT)[0] == 401
        assert server.ask("GET", "/v1/models", Authorization="Bearer é")[0] == 401
        assert server.ask("GET", "/health")[0] == 200


def test_a_web_page_is_refused_unless_its_origin_is_allowed(model):
    page = "http://localhost:3000"
    with serving(model) as server:
        assert server.ask("POST", "/v1/completions", SHORT, Origin=page)[0] == 403
    with serving(model, origins=[page], api_keys=["secret"]) as server:
        headers = {"Origin": page, "Access_Control_Request_Method": "POST"}
        with closing(server.send("OPTIONS", "/v1/completions", **headers)) as preflight:
            assert preflight.getresponse().getheader("Access-Control-Allow-Origin") == page
        for origin, status in [(page, 200), (page + "1", 403)]:
            headers = {"Origin": origin, "Authorization": "Bearer secret"}
            assert server.ask("POST", "/v1/completions", SHORT, **headers)[0] == status


def test_an_oversized_body_gets_413_whether_or_not_it_declares_its_length(model):
    body = json.dumps(SHORT).encode()
    with serving(model, max_body=len(body)) as server:
        assert server.ask("POST", "/v1/completions", body)[0] == 200
        assert server.ask("POST", "/v1/completions", body + b" ")[0] == 413
        assert server.ask("POST", "/v1/completions", iter([body, b" "]))[0] == 413


def test_past_the_queue_a_request_gets_429_and_leaving_frees_a_place(held):
    with serving(held, sessions=1, queue=1) as server:
        first, second = (server.send("POST", "/v1/completions", SHORT) for _ in range(2))
        server.wait_for(running=1, waiting=1)
        with pytest.raises(openai.RateLimitError):
            server.client().completions.create(model="m", **SHORT)
        second.close()
        server.wait_for(running=1, waiting=0)
        third = server.send("POST", "/v1/completions", SHORT)
        server.wait_for(running=1, waiting=1)
        held.release.set()
        assert [each.getresponse().status for each in (first, third)] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_choice(model, held, stream):
    request = {**SHORT, "stream": stream, "n": 3, "logit_bias": endless(model), "max_tokens": 9999}
    with serving(held, sessions=1) as server:
        with closing(server.send("POST", "/v1/completions", request)):
            assert held.entered.wait(30)
            until(lambda: len(held.streams) == 3)
        server.wait_for(running=0)
        held.release.set()
        until(lambda: any(each.reply.finish_reason == "cancelled" for each in held.streams))
        answer = server.ask("POST", "/v1/completions", {**SHORT, "seed": 1})[1]
        assert answer["choices"][0]["text"] == model.generate(**SHORT, seed=1).text
        assert all(len(each.reply.tokens) <= 2 for each in held.streams)


def test_the_choices_of_a_request_run_at_once(model):
    together = threading.Barrier(6)
    steered = Steered(model, lambda: pausing(lambda: together.wait(30)))
    with serving(steered, sessions=1) as server:
        request = {"prompt": ["a", "b"], "n": 3, "max_tokens": 1}
        status, answer = server.ask("POST", "/v1/completions", request)
    assert (status, [choice["index"] for choice in answer["choices"]]) == (200, [*range(6)])


def test_keep_alives_are_sent_before_the_first_token(held):
    with serving(held, beat_seconds=0.01) as server:
        response = server.send("POST", "/v1/completions", {**SHORT, "stream": True}).getresponse()
        assert response.readline() == b": keep-alive\n"
        held.release.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_failure_after_a_stream_has_started_reaches_the_client(model):
    def fail():
        raise nopal.ModelError("the logits are not finite")

    with serving(Steered(model, lambda: pausing(fail))) as server, server.client() as client:
        with pytest.raises(openai.APIError, match="not finite"):
            list(client.completions.create(model="m", stream=True, **SHORT))
        with pytest.raises(openai.InternalServerError, match="not finite"):
            client.completions.create(model="m", **SHORT)
        with pytest.raises(openai.APIError, match="not finite"):
            list(client.responses.create(model="m", input="Hi", stream=True))


@pytest.mark.posix
def test_sigterm_ends_a_busy_server_cleanly(model):
    command = [*NOPAL, "serve", model.path, "--port", "0", "-q", "-t", "1", "-c", str(1 << 17)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.stderr.readline())[1]
            server = Address(int(port))
            request = {"prompt": "Hi", "max_tokens": 1 << 17, "logit_bias": endless(model), "n": 2}
            unread = json.dumps(request | {"stream": True, "logprobs": 20}).encode()
            stalled = server.post("/v1/completions", unread)
            upload = server.post("/v1/completions", json.dumps(SHORT).encode(), missing=1)
            chunks = server.client().completions.create(model="m", stream=True, **request)
            next(chunks)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)
            with stalled, upload:
                assert upload.recv(4096).startswith(b"HTTP/1.1 503 ")
                assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_port_that_is_taken_gets_one_clear_message(model):
    with listen("127.0.0.1", 0) as taken:
        command = [*NOPAL, "serve", model.path, "--port", str(taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "cannot listen" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("path", generating(""))
def test_every_api_shares_the_queue_and_cancels_on_a_disconnect(held, path):
    held.steer = lambda wait=held.steer: wait() | {"max_tokens": 9999, "seed": 0}  # no early end
    with serving(held, sessions=1, queue=0) as server:
        with closing(server.send("POST", path, generating("Hi")[path] | {"stream": True})):
            assert held.entered.wait(30)
            assert server.ask("POST", path, generating("Hi")[path])[0] == 429
        server.wait_for(running=0)
        held.release.set()
        until(lambda: held.streams[0].reply.finish_reason == "cancelled")


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(model):
    lines = []
    with serving(model, log=lines.append) as server:
        for path, body in generating("secret").items():
            server.ask("POST", path, body | {"model": "secret", "logit_bias": endless(model)})
        server.ask("POST", "/v1/completions", {"secret": 1})
        server.ask("SECRET", "/secret?secret")
        server.ask("GET", "/v1/models/secret")
        server.post("/v1/completions", b"{}", missing=1).close()
        until(lambda: len(lines) == 10)
    assert "secret" not in "".join(lines).lower()
    for line, path in zip(lines, generating(""), strict=False):
        counts = r"prompt=\d+ cached=\d+ generated=1 .*prefill=[\d.]+s .*total=[\d.]+s"
        assert re.fullmatch(rf"[\dT:-]+ POST {path} 200 model=tiny {counts}", line)
    assert [line.split()[1:4] for line in lines[6:9]] == [
        ["POST", "/v1/completions", "400"],
        ["-", "-", "404"],
        ["GET", "/v1/models/{name}", "200"],
    ]


def test_a_completions_markers_are_tokens_unless_it_says_otherwise(model):
    with serving(model) as server:
        for special in (None, False):
            body = {"prompt": "<|im_start|>", "max_tokens": 0, "special": special}
            count = server.ask("POST", "/v1/completions", body)[1]["usage"]["prompt_tokens"]
            assert count == len(model.tokenizer.encode("<|im_start|>", special=special is None))
