import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from nopal.server.encoding import BLOCK
from scripted import WEATHER, endless, user
from served import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions
HI = {"model": "any name", "messages": user("Hi")}


def test_models_are_listed_and_any_name_is_known(client):
    assert [card.id for card in client.models.list()] == ["tiny"]
    assert client.models.retrieve("some/other").id == "some/other"


def test_max_completion_tokens_is_honoured_and_parts_are_joined(model, client):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "world"}]
    options = {"seed": 1, "logit_bias": endless(model)}
    expected = model.chat(user("Hello\n\nworld"), max_tokens=7, **options)
    got = client.chat.completions.create(
        model="gpt-4o", messages=user(parts), max_completion_tokens=7, **options
    )
    assert (got.choices[0].message.content, got.choices[0].finish_reason) == (
        expected.text,
        "length",
    )
    prompt = expected.stats.prompt_tokens
    assert (got.usage.prompt_tokens, got.usage.total_tokens) == (prompt, prompt + 7)


@pytest.mark.parametrize("usage", [True, False])
def test_a_stream_equals_the_library_and_ends_with_usage_on_request(model, client, usage):
    options = {"seed": 2, "max_tokens": 9, "logit_bias": endless(model)}
    expected = model.chat(user("Hi"), logprobs=2, **options)
    options |= {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": usage}}
    chunks = list(client.chat.completions.create(stream=True, **HI, **options))
    if usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 9)
    assert not any(chunk.usage for chunk in chunks)
    choices = [chunk.choices[0] for chunk in chunks]
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert "".join(choice.delta.content or "" for choice in choices) == expected.text
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert [(e.logprob, [top.logprob for top in e.top_logprobs]) for e in entries] == [
        (e.logprob, [value for _, value in e.top]) for e in expected.logprobs
    ]
    assert [bytes(e.bytes) for e in entries] == [*map(model.tokenizer.piece, expected.tokens)]


def test_a_forced_call_has_an_id_and_arguments_as_a_json_string(client):
    choice = {"type": "function", "function": {"name": "weather"}}
    request = {**HI, "tools": [WEATHER], "tool_choice": choice, "seed": 0}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, client.chat.completions.create(**request)):
        (call,) = completion.choices[0].message.tool_calls
        assert (call.function.name, completion.choices[0].finish_reason) == (
            "weather",
            "tool_calls",
        )
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Zürich")
        assert call.id
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    messages = [*user("Hi"), completion.choices[0].message, result]
    assert client.chat.completions.create(model="m", messages=messages, max_tokens=1).choices


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    pet: Pet | None


def test_parse_gives_a_pydantic_model_from_a_model_that_likes_newlines(model, client):
    bias = {model.tokenizer.token_id("<0x0A>"): 100}
    got = client.chat.completions.parse(**HI, response_format=Owner, logit_bias=bias, seed=0)
    assert isinstance(got.choices[0].message.parsed, Owner)
    assert got.choices[0].message.content.endswith("}")


def test_completions_take_text_ids_batches_and_n(model, client):
    options = {"logit_bias": endless(model), "logprobs": 1}
    ids = model.tokenizer.encode("Hello")
    got = client.completions.create(model="m", prompt=["Hi", ids], n=2, seed=4, **options)
    expected = [
        model.generate(prompt, seed=seed, max_tokens=16, **options)
        for prompt in ("Hi", ids)
        for seed in (4, 5)
    ]
    assert [(c.index, c.text) for c in got.choices] == [*enumerate(r.text for r in expected)]
    assert got.choices[0].logprobs.token_logprobs == [e.logprob for e in expected[0].logprobs]
    assert (got.usage.prompt_tokens, got.usage.completion_tokens) == (4, 64)
    chunks = client.completions.create(model="m", prompt=ids, seed=4, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[2].text


def test_more_streamed_choices_than_run_at_once_each_equal_their_solo_run(model, client):
    texts = [""] * 20
    for chunk in client.chat.completions.create(**HI, n=20, seed=7, max_tokens=4, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [model.chat(user("Hi"), seed=7 + n, max_tokens=4).text for n in range(20)]


def test_a_response_of_many_blocks_is_whole(model, server):
    options = {"seed": 1, "max_tokens": 120, "logit_bias": endless(model)}
    request = {**HI, **options, "logprobs": True, "top_logprobs": 20}
    with closing(server.send("POST", "/v1/chat/completions", request)) as connection:
        data = connection.getresponse().read()
    assert len(data) > 2 * BLOCK
    entries = json.loads(data)["choices"][0]["logprobs"]["content"]
    assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries] == [
        [value for _, value in entry.top]
        for entry in model.chat(user("Hi"), logprobs=20, **options).logprobs
    ]


@pytest.mark.parametrize(("path", "name"), [("completions", "prompt"), ("embeddings", "input")])
@pytest.mark.parametrize(
    "bad", ["x" * 2000, [], [-1], [1.5], [10**6], "\ud800", None], ids=range(7)
)
def test_the_input_that_spoils_a_batch_is_named(server, path, name, bad):
    status, answer = server.ask(
        "POST", f"/v1/{path}", {"model": "tiny", name: ["Hi"] * 17 + [bad, "Hi"]}
    )
    assert (status, answer["error"]["param"]) == (400, f"{name}[17]")
    assert answer["error"]["message"].startswith(f"{name}[17]")
    assert (answer["error"]["code"] == "context_length_exceeded") == (bad == "x" * 2000)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_embeddings_equal_the_library(model, client, encoding):
    got = client.embeddings.create(model="tiny", input=["Hi", "Hello world"], **encoding)
    np.testing.assert_array_equal(
        [e.embedding for e in got.data], model.embed(["Hi", "Hello world"])
    )
    assert got.usage.prompt_tokens == 5
    short = client.embeddings.create(model="tiny", input="Hi", dimensions=8, **encoding)
    assert short.data[0].embedding == model.embed("Hi", dimensions=8).tolist()
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        client.embeddings.create(model="tiny", input="Hi", dimensions=65)


def test_an_embedding_takes_the_librarys_options(model, call):
    options = {"pooling": "last", "normalize": False, "truncate": True}
    got = call("embeddings", model="tiny", input="x" * 2000, **options)
    assert got["data"][0]["embedding"] == model.embed("x" * 2000, **options).tolist()
    assert got["usage"]["prompt_tokens"] == 1024


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_object", "schema": {"uniqueItems": True}}}, "unique"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "n: "),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": user([{"type": "image_url"}])}, "not a data: URL"),
        ({"messages": user("x" * 2000)}, "2010 .* 1024"),
    ],
)
def test_what_cannot_be_honoured_gets_400(client, stream, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(**HI | fields, stream=stream)
    assert caught.value.type == "invalid_request_error"
    assert (caught.value.code == "context_length_exceeded") == ("1024" in cause)


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/chat/completions", b"{", 400),
        ("POST", "/v1/chat/completions", b"[]", 400),
        ("POST", "/v1/chat/completions", b"[" * 100_000, 400),
        ("POST", "/v1/chat/completions", b"[" + b"[]," * (1 << 20) + b"1]", 413),
        ("POST", "/v1/chat/completions", {}, 400),
        ("POST", "/v1/chat/completions", {"messages": user("\ud800")}, 400),
        ("POST", "/v1/chat/completions", {"messages": user("Hi"), "\ud800": 1}, 400),
        ("POST", "/v1/completions", {"prompt": []}, 400),
        ("POST", "/v1/completions", {"prompt": [9999]}, 400),
        ("POST", "/v1/completions", {"prompt": "Hi", "seed": 1 << 70}, 400),
        ("POST", "/v1/embeddings", {"input": {"a": 1}}, 400),
        ("GET", "/v1/embeddings", None, 405),
        ("GET", "/v1/nothing", None, 404),
    ],
    ids=range(13),
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, method, path, body, status):
    got, answer = server.ask(method, path, body)
    assert (got, answer["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_sixteen_clients_at_once_each_get_their_solo_result(model, client):
    def options(n):
        return {"messages": user(f"Hello {n}"), "seed": n, "max_tokens": 30}

    def ask(n):
        got = client.chat.completions.create(model="m", stream=n % 2 == 1, **options(n))
        if n % 2:
            return "".join(chunk.choices[0].delta.content or "" for chunk in got)
        return got.choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [model.chat(**options(n)).text for n in range(16)]


def test_interleaved_conversations_reuse_their_caches(model):
    system = {"role": "system", "content": "Hello world " * 20}
    talks, totals = [[system], [system], [system]], [0, 0, 0]
    bias = {model.tokenizer.token_id("a"): 100}
    with serving(model, sessions=3) as server, server.client() as client:
        for _ in range(3):
            for n, talk in enumerate(talks):
                talk += user(f"my name is {n}")
                got = client.chat.completions.create(
                    model="m", messages=talk, max_tokens=5, logit_bias=bias
                )
                cached = got.usage.prompt_tokens_details.cached_tokens
                assert totals[n] <= cached < got.usage.prompt_tokens
                totals[n] = got.usage.total_tokens - 1  # the last token was never evaluated
                talk.append({"role": "assistant", "content": got.choices[0].message.content})
