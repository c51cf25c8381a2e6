"""Thoughts, continued turns and grammars, on each route."""

import re

import pytest

from scripted import saying, user
from served import serving

THOUGHT = ("<think>", "Hm?", "</think>", "4")


@pytest.fixture(scope="module")
def model(thinker):
    return thinker


def test_a_thought_is_reasoning_content(model, client, steer):
    steer(lambda: saying(model, *THOUGHT))
    request = {"model": "m", "messages": user("Hi"), "reasoning_effort": "low"}
    whole = client.chat.completions.create(**request)
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm?", "4")
    assert 3 <= whole.usage.completion_tokens_details.reasoning_tokens <= 5
    chunks = client.chat.completions.create(**request, stream=True)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm?"
    assert "".join(delta.get("content", "") for delta in deltas) == "4"


def test_a_thought_is_an_item_of_a_response(model, client, steer):
    steer(lambda: saying(model, *THOUGHT))
    with client.responses.stream(model="m", input="Hi", reasoning={"effort": "low"}) as stream:
        deltas = [e.delta for e in stream if e.type == "response.reasoning_text.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == "Hm?"
    for got in (streamed, client.responses.create(model="m", input="Hi")):
        assert [item.type for item in got.output] == ["reasoning", "message"]
        assert (got.output[0].content[0].text, got.output_text) == ("Hm?", "4")
        assert 3 <= got.usage.output_tokens_details.reasoning_tokens <= 5
    assert client.responses.create(model="m", input=[*user("Hi"), *got.output, *user("And?")]).id


def test_fields_reach_the_template(call):
    def tokens(**fields):
        got = call("chat/completions", messages=user("Hi"), max_tokens=0, **fields)
        return got["usage"]["prompt_tokens"]

    assert tokens(chat_template_kwargs={"enable_thinking": False}) == tokens() + 2
    assert tokens(reasoning_effort="none") == tokens() + 2
    assert tokens(chat_template_kwargs={"mood": "calm"}) > tokens()


def test_the_last_message_can_be_continued(model, call):
    messages = [*user("Hi"), {"role": "assistant", "content": "1. Apple 2."}]
    options = {"continue_final_message": True, "seed": 1, "max_tokens": 5}
    got = call("chat/completions", messages=messages, add_generation_prompt=False, **options)
    assert got["choices"][0]["message"] == model.chat(messages, **options).message
    assert got["usage"]["prompt_tokens"] < len(model.chat_tokens(messages))


def test_a_reply_stops_at_a_token_id(model, call, steer):
    steer(lambda: saying(model, "Done.", "<|im_start|>", "more"))
    ids = [model.tokenizer.token_id("<|im_start|>")]
    assert call("completions", prompt="Hi", stop_token_ids=ids)["choices"][0]["text"] == "Done."


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "[12]{3}"},
        {"structured_outputs": {"choice": ["111", "212"]}},
        {"grammar": "root ::= [12] [12] [12]"},
        {"response_format": {"type": "regex", "regex": "[12]{3}"}},
    ],
)
def test_a_grammar_holds(call, fields):
    assert re.fullmatch("[12]{3}", call("completions", prompt="Hi", **fields)["choices"][0]["text"])


def test_the_servers_defaults_give_way_to_a_request(model):
    def prompt_tokens(**fields):
        body = {"messages": user("Hi"), "max_tokens": 1, **fields}
        return server.ask("POST", "/v1/chat/completions", body)[1]["usage"]["prompt_tokens"]

    on, off = (len(model.chat_tokens(user("Hi"), think=think)) for think in (True, False))
    with serving(model, think=False, truncate=True) as server:
        assert prompt_tokens() == off != on == prompt_tokens(reasoning_effort="low")
        assert prompt_tokens(chat_template_kwargs={"enable_thinking": True}) == on
        long = {"model": "tiny", "input": "x" * 2000}
        assert server.ask("POST", "/v1/embeddings", long)[0] == 200
        assert server.ask("POST", "/v1/embeddings", long | {"truncate": False})[0] == 400
