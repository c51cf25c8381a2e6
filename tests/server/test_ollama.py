"""Ollama's API, through its own client and LangChain's."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime
from typing import Literal

import ollama
import pydantic
import pytest
from langchain_ollama import ChatOllama, OllamaEmbeddings

import nopal
from nopal.server.apis.ollama import _Chat
from scripted import WEATHER, saying, user
from served import pausing

OPTIONS = {"seed": 1, "num_predict": 8, "temperature": 2}
SAME = {"seed": 1, "max_tokens": 8, "temperature": 2}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


@pytest.fixture(scope="module")
def model(thinker):
    return thinker


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def test_chat_and_generate_equal_the_library_whole_and_streamed(model, client):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    expected = model.chat(messages, **SAME)
    options = OPTIONS | {"num_ctx": 1 << 20, "num_gpu": 1, "unheard_of": 2}
    whole = client.chat("tiny", messages, options=options)
    *parts, last = client.chat("tiny", messages, options=options, stream=True)
    assert whole.message.content == "".join(p.message.content for p in parts) == expected.text
    for done in (whole, last):
        assert (done.done, done.done_reason, done.eval_count) == (True, "length", 8)
        assert done.prompt_eval_count == expected.stats.prompt_tokens
        assert done.total_duration > done.eval_duration > 1000
    assert not any(part.done for part in parts)
    got = client.generate("tiny", "Hi", system="Be brief.", options=options, stream=True)
    assert "".join(part.response for part in got) == expected.text


def test_a_raw_prompt_has_no_template_and_its_markers_count(model, client):
    got = client.generate("tiny", "<|im_start|>a", raw=True, options=OPTIONS, logprobs=True)
    expected = model.generate("<|im_start|>a", special=True, logprobs=True, **SAME)
    assert got.response == expected.text
    assert [one.logprob for one in got.logprobs] == [one.logprob for one in expected.logprobs]


def test_a_stream_is_the_default_and_is_lines_of_json(server):
    body = {"messages": user("Hi"), "options": OPTIONS}
    with closing(server.send("POST", "/api/chat", body)) as connection:
        response = connection.getresponse()
        assert response.getheader("content-type") == "application/x-ndjson"
        assert [*map(json.loads, response.read().splitlines())][-1]["done"]


def test_thinking_formats_and_tools(model, client, steer):
    assert Weather.model_validate_json(
        client.chat(
            "tiny", user("Hi"), format=Weather.model_json_schema(), think=False
        ).message.content
    )
    steer(lambda: saying(model, "<think>", "Hm?", "</think>", CALL))
    ask = {"model": "tiny", "messages": user("Hi"), "tools": [WEATHER], "think": "low"}
    whole, parts = client.chat(**ask), [part.message for part in client.chat(**ask, stream=True)]
    assert whole.message.thinking == "".join(part.thinking or "" for part in parts) == "Hm?"
    for (call,) in (whole.message.tool_calls, [c for p in parts for c in p.tool_calls or ()]):
        assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    turns = [*user("Hi"), whole.message, {"role": "tool", "tool_name": "weather", "content": "Sun"}]
    assert client.chat(**ask | {"messages": turns}).prompt_eval_count > whole.prompt_eval_count


def test_a_result_finds_its_call_by_the_tools_name():
    calls = [{"function": {"name": name}} for name in "fgf"]
    results = [{"role": "tool", "tool_name": name} for name in "gff"]
    turn, *answers = _Chat.of(
        {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    ).conversation()
    ids = [call["id"] for call in turn["tool_calls"]]
    assert [ids.index(answer["tool_call_id"]) for answer in answers] == [1, 0, 2]


def test_embeddings(model, client):
    texts = ["Hi", "x" * 2000]
    assert client.embed("tiny", texts).embeddings == model.embed(texts, truncate=True).tolist()
    assert client.embeddings("tiny", "Hi").embedding == model.embed("Hi", normalize=False).tolist()
    with pytest.raises(ollama.ResponseError, match=r"input\[1\] needs"):
        client.embed("tiny", texts, truncate=False)


def test_a_failure_in_a_stream_reaches_the_client(client, steer):
    def fail():
        raise nopal.ModelError("the logits are not finite")

    steer(lambda: pausing(fail))
    with pytest.raises(ollama.ResponseError, match="not finite"):
        list(client.chat("tiny", user("Hi"), stream=True))


def test_what_clients_ask_at_start_up(server, client):
    """VS Code, Open WebUI and Continue."""
    for method, text in (("GET", b"Ollama is running"), ("HEAD", b"")):
        with closing(server.send(method, "/", Accept="*/*")) as connection:
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, text)
    version = server.ask("GET", "/api/version")[1]["version"]
    assert [*map(int, version.split("."))] >= [0, 6, 4]
    (listed,) = client.list().models
    assert (listed.model, listed.details.family, len(listed.digest)) == ("tiny:latest", "llama", 64)
    shown = client.show(listed.model)
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1024
    by_name = server.ask("POST", "/api/show", {"name": "tiny"})[1]
    assert re.fullmatch(r"num_ctx\s+1024", by_name["parameters"])
    assert client.chat("tiny").done_reason == "load"
    (running,) = client.ps().models
    assert (running.expires_at > datetime.now(UTC), running.context_length) == (True, 1024)


def test_langchain(model, server, steer):
    address = {"model": "tiny", "base_url": server.url, "validate_model_on_init": True}
    llm = ChatOllama(**address, reasoning=False)
    assert isinstance(llm.with_structured_output(Weather).invoke("Hi"), Weather)
    steer(lambda: saying(model, CALL))
    asked = llm.bind_tools([WEATHER]).invoke("Hi")
    (call,) = asked.tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
    steer(lambda: saying(model, "Sunny."))
    result = {"role": "tool", "tool_call_id": call["id"], "content": "sun"}
    assert "".join(part.text for part in llm.stream([*user("Hi"), asked, result])) == "Sunny."
    assert OllamaEmbeddings(**address).embed_query("Hi") == model.embed("Hi").tolist()
