import json

import pydantic
import pytest

import nopal
from scripted import WEATHER, user

pytestmark = pytest.mark.real_weights
GREEDY = {"temperature": 0, "max_tokens": 48}


@pytest.fixture(scope="module")
def model():
    with nopal.load("smollm2") as model:
        yield model


def test_the_capital_of_france(model):
    reply = model.chat(user("What is the capital of France?"), **GREEDY)
    assert "Paris" in reply.text


def test_a_name_is_recalled_from_the_reused_cache(model):
    session, messages = model.session(), user("My name is Henry")
    first = session.chat(messages, **GREEDY)
    held = len(session.tokens)
    second = session.chat([*messages, first.message, *user("What is my name?")], **GREEDY)
    assert "Henry" in second.text
    assert second.stats.cached_tokens == held > first.stats.prompt_tokens


def test_json_and_a_forced_call(model):
    schema = {
        "type": "object",
        "properties": {"capital": {"type": "string"}},
        "required": ["capital"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "schema": schema}
    reply = model.chat(user("What is the capital of France?"), response_format=shape, **GREEDY)
    assert json.loads(reply.text) == {"capital": "Paris"}
    question = user("What is the weather in Oslo?")
    reply = model.chat(question, tools=[WEATHER], tool_choice="required", **GREEDY)
    assert reply.tool_calls[0].arguments == {"city": "Oslo"}


def test_extraction_invents_no_keys(model):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    question = user("Ann is 31 and lives in Oslo. Extract.")
    for seed in range(4):
        reply = model.chat(question, response_format=Person, seed=seed, max_tokens=60)
        assert json.loads(reply.text).keys() == {"name", "age"}
        assert isinstance(reply.parsed, Person)


def test_a_message_is_continued(model):
    begun = {"role": "assistant", "content": "The capital of France is"}
    messages = [*user("What is the capital of France?"), begun]
    assert model.chat(messages, continue_final_message=True, **GREEDY).text.startswith(" Paris")


def test_like_texts_embed_closer(model):
    cat, kitten, tax = model.embed(
        ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "File your tax return."]
    )
    assert cat @ kitten > cat @ tax
