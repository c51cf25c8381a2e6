"""Whatever is sent, each API refuses it in its own shape, and never fails inside."""

import copy
import json
from contextlib import closing

import pytest

from nopal.server.requests import Chat, Completion, Embedding
from nopal.server.routes import POST
from scripted import WEATHER, user
from served import PNG, generating

ODD = [None, True, -2, 1 << 70, float("nan"), "\ud800", [], [[]], [None], {}, {"type": []}]
ODD += [[{"type": []}]]
URL = f"data:image/png;base64,{PNG}"
LEAST = generating("Hi") | {
    "/v1/embeddings": {"model": "tiny", "input": "Hi"},
    "/v1/messages/count_tokens": {"messages": user("Hi")},
    "/api/embed": {"model": "tiny", "input": "Hi"},
    "/api/embeddings": {"model": "tiny", "prompt": "Hi"},
    "/api/show": {"model": "tiny"},
}
SYNONYMS = ["options", "reasoning", "reasoning_effort", "structured_outputs", "metadata"]
SYNONYMS += ["guided_json", "guided_choice", "grammar", "format", "typical_p"]
FUNCTION = {"name": "weather", "arguments": {}}


def every_field(body):
    return dict.fromkeys([*body.model_fields, *body.passed, *SYNONYMS])


FULL = {
    "/v1/chat/completions": every_field(Chat)
    | {"messages": user([{"type": "text", "text": "Hi"}]), "max_tokens": 1},
    "/v1/completions": every_field(Completion) | LEAST["/v1/completions"],
    "/v1/embeddings": every_field(Embedding) | LEAST["/v1/embeddings"],
    "/v1/responses": {
        **dict.fromkeys(["instructions", "include", "metadata", "truncation", "temperature"]),
        "max_output_tokens": 1,
        "text": {"format": None},
        "input": [
            *user([{"type": "input_text", "text": "Hi"}]),
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "tool_choice": "auto",
    },
    "/v1/messages": {
        **dict.fromkeys(["stop_sequences", "temperature", "stream", "model"]),
        "max_tokens": 1,
        "system": "Be brief.",
        "messages": [
            *user("Hi"),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "a", "content": "1"}]),
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": None},
    },
    "/v1/messages/count_tokens": {"messages": user("Hi"), "tools": None, "system": None},
    "/api/chat": {
        **dict.fromkeys(["format", "think", "keep_alive", "tools", "logprobs", "model"]),
        "stream": False,
        "options": {"num_predict": 1, "stop": None, "seed": None},
        "messages": [
            {"role": "user", "content": "Hi", "images": None},
            {"role": "assistant", "tool_calls": [{"function": FUNCTION}]},
            {"role": "tool", "tool_name": "weather", "content": "1"},
        ],
    },
    "/api/generate": dict.fromkeys(["system", "raw", "suffix", "images", "context"])
    | LEAST["/api/generate"],
    "/api/embed": dict.fromkeys(["truncate", "dimensions"]) | LEAST["/api/embed"],
    "/api/embeddings": LEAST["/api/embeddings"],
    "/api/show": {"model": "tiny", "name": None},
}


def message_of(path, body):
    """The message of an error that has the shape of this path's API."""
    if path.startswith("/api/"):
        assert body.keys() == {"error"}
        return body["error"] + ""
    if "rerank" in path:
        assert body == dict.fromkeys(("message", "detail"), body["message"])
        return body["message"]
    if path.startswith("/v1/messages"):
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["message"]


def places(value, at=()):
    inner = enumerate(value) if isinstance(value, list) else ()
    for key, item in value.items() if isinstance(value, dict) else inner:
        yield (*at, key)
        yield from places(item, (*at, key))


@pytest.mark.parametrize("path", POST)
def test_a_body_that_is_no_json_object(server, path):
    deep = b'{"a":' * 300 + b"1" + b"}" * 300
    for data in (b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000, deep):
        status, body = server.ask("POST", path, data)
        assert (status, "request body" in message_of(path, body)) == (400, True)
    status, body = server.ask("GET", path)
    assert (status, message_of(path, body)) == (405, "Method Not Allowed")


@pytest.mark.parametrize("path", FULL)
def test_no_value_in_any_place_is_an_internal_error(model, server, steer, path):
    steer(lambda: {"max_tokens": 1})
    assert server.ask("POST", path, FULL[path])[0] == 200
    for *way, last in places(FULL[path]):
        for value in ODD:
            inner = body = copy.deepcopy(FULL[path])
            for step in way:
                inner = inner[step]
            inner[last] = value
            with closing(server.send("POST", path, body)) as connection:
                response = connection.getresponse()
                data = response.read()
            assert response.status in (200, 400, 404), (way, last, value, data)
            assert b"NaN" not in data, (way, last, value)
            if response.status != 200:
                assert message_of(path, json.loads(data))


@pytest.mark.parametrize("path", generating(""))
def test_a_prompt_that_is_too_long(server, path):
    status, body = server.ask("POST", path, generating("x" * 2000)[path] | {"stream": True})
    assert (status, "1024" in message_of(path, body)) == (400, True)


def anthropic_image(**source):
    return {"messages": user([{"type": "image", "source": source}])}


def openai_image(url):
    return {"messages": user([{"type": "image_url", "image_url": {"url": url}}])}


IMAGES = {
    "/v1/chat/completions": openai_image(URL),
    "/v1/responses": {"input": user([{"type": "input_image", "image_url": URL}])},
    "/v1/messages": anthropic_image(type="base64", media_type="image/png", data=PNG),
    "/api/chat": {"messages": [{"role": "user", "images": [PNG]}]},
    "/api/generate": {"images": [PNG]},
}


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_reaches_the_library_which_says_that_the_model_cannot_see(
    server, served, monkeypatch, path
):
    status, body = server.ask("POST", path, LEAST[path] | IMAGES[path])
    assert (status, "image" in message_of(path, body)) == (400, True)
    seen, chat = [], served.chat
    spy = lambda messages, **options: chat(seen.extend(messages) or user("Hi"), **options)  # noqa: E731
    monkeypatch.setitem(vars(served), "chat", spy)
    assert server.ask("POST", path, LEAST[path] | IMAGES[path])[0] == 200
    assert seen[0]["content"][0] == {"type": "image_url", "image_url": {"url": URL}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/chat/completions", openai_image("photo.png"), "data: URL"),
        ("/v1/chat/completions", {"messages": user(None)}, "no content"),
        ("/v1/chat/completions", {"messages": user([{"type": "input_audio"}])}, "input_audio"),
        ("/v1/messages", anthropic_image(type="url", url="photo.png"), "data: URL"),
        ("/v1/messages", {"messages": user([{"type": "search_result"}])}, "search_result"),
        (
            "/v1/messages",
            {"messages": user([{"type": "document", "source": {"type": "base64", "data": ""}}])},
            "messages[0].content[0].source.type",
        ),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ("/v1/responses", {"input": user([{"type": "input_image", "file_id": "a"}])}, "image_url"),
        ("/api/generate", {"raw": True, "images": [PNG]}, "images is not supported with raw"),
        ("/api/generate", {"suffix": "}"}, "suffix"),
        ("/api/generate", {"context": [1]}, "context"),
        ("/api/chat", {"keep_alive": "soon"}, "keep_alive must be"),
        ("/api/chat", {"tools": [WEATHER, WEATHER]}, "repeats"),
        ("/api/embed", {"images": [PNG]}, "images"),
        ("/api/embed", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "x" * 2000}, '"truncate": true'),
    ],
)
def test_what_cannot_be_taken_is_refused_and_never_dropped(server, path, fields, cause):
    status, body = server.ask("POST", path, LEAST[path] | fields)
    assert (status, cause in message_of(path, body)) == (400, True), body
