"""Anthropic's Messages API, through its own client."""

import anthropic
import pytest

import nopal
from nopal.server.apis.anthropic import _Prompt
from scripted import WEATHER, saying, user
from served import pausing

TOOL = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
ASK = {"model": "claude-any", "messages": user("Hi"), "max_tokens": 200}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture(scope="module")
def model(thinker):
    return thinker


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def both(client, **fields):
    """The message as it comes whole, and as the client builds it from a stream."""
    with client.messages.stream(**ASK | fields) as stream:
        return client.messages.create(**ASK | fields), stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_equals_the_librarys_chat(model, client):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    expected = model.chat(messages, seed=1, max_tokens=8, think=False)
    for got in both(client, system="Be brief.", max_tokens=8, extra_body={"seed": 1}):
        assert ([block.text for block in got.content], got.stop_reason) == (
            [expected.text],
            "max_tokens",
        )
        assert (prompt_tokens(got), got.usage.output_tokens) == (expected.stats.prompt_tokens, 8)
    assert [each.id for each in client.models.list()] == ["tiny"]


def test_thinking_is_a_block_for_those_who_ask(model, client, steer):
    steer(lambda: saying(model, "<think>", "Hm?", "</think>", "4"))
    for got in both(client, **THINK):
        thought, text = got.content
        assert (thought.thinking, text.text, got.stop_reason) == ("Hm?", "4", "end_turn")
    steer(lambda: saying(model, "<think>", "Hm?", "</think>", "4") | {"think": True})
    assert [[block.text for block in got.content] for got in both(client)] == [["4"], ["4"]]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_round_of_tools(client, choice):
    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    for got in both(client, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True}):
        (call,) = got.content
        assert (got.stop_reason, call.name, [*call.input]) == ("tool_use", "weather", ["city"])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sun"}
    turns = [*user("Hi"), {"role": "assistant", "content": got.content}, *user([result])]
    ask = {"model": "m", "messages": turns, "tools": tools}
    counted = client.messages.count_tokens(**ask).input_tokens
    assert counted == prompt_tokens(client.messages.create(**ask, max_tokens=1))


def test_blocks_become_messages():
    def text(words):
        return {"type": "text", "text": words}

    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    result["content"] = [text("No"), {"type": "tool_reference", "tool_name": "g"}]
    thought = {"type": "thinking", "thinking": "Hm", "signature": ""}
    turns = [{"role": "assistant", "content": [thought, text("Wait"), call]}]
    turns += [*user([text("And?"), result]), {"role": "system", "content": "Hurry"}]
    messages = _Prompt.of({"messages": turns}).chat({}).messages
    calls = [{"id": "a", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    assert [{key: value for key, value in each.items() if value} for each in messages] == [
        {
            "role": "assistant",
            "content": [text("Wait")],
            "reasoning_content": "Hm",
            "tool_calls": calls,
        },
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": [text("Error:"), text("No"), text("The tool g is available.")],
        },
        {"role": "user", "content": [text("And?")]},
        {"role": "system", "content": [text("Hurry")]},
    ]


def test_a_coding_agents_second_turn_reuses_the_cache(client):
    def turn(stamp, messages):
        first = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}
        rules = {
            "type": "text",
            "text": "Edit files. " * 30,
            "cache_control": {"type": "ephemeral"},
        }
        fields = {"system": [first, rules], "messages": messages, "max_tokens": 1}
        return client.beta.messages.create(**ASK | fields, extra_body={"cache_salt": "agent"})

    first = turn("0a1b2", user("Hi"))
    second = turn("f9e8d", [*user("Hi"), {"role": "assistant", "content": "Yes"}, *user("Go")])
    assert first.usage.cache_read_input_tokens == 0
    assert second.usage.cache_read_input_tokens > 0.75 * prompt_tokens(first)


def test_a_last_turn_of_the_assistants_is_continued(model, client):
    messages = [*user("Hi"), {"role": "assistant", "content": "Well"}]
    got = client.messages.create(**ASK | {"messages": messages, "max_tokens": 1})
    ids = model.chat_tokens(messages, continue_final_message=True, think=False)
    assert prompt_tokens(got) == len(ids)


def test_errors(client, steer):
    long = {"model": "m", "messages": user("x" * 2000)}
    assert client.messages.count_tokens(**long).input_tokens > 2000
    with pytest.raises(anthropic.BadRequestError, match=r"too long: \d+ tokens > 1024 maximum"):
        client.messages.create(**long, max_tokens=1)

    def fail():
        raise nopal.ModelError("the logits are not finite")

    steer(lambda: pausing(fail))
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        list(client.messages.create(**ASK, stream=True))


def test_a_stop_sequence_is_named(model, client, steer):
    steer(lambda: saying(model, "one, two; three"))
    for got in both(client, stop_sequences=["!", ";"]):
        assert got.content[0].text == "one, two"
        assert (got.stop_reason, got.stop_sequence) == ("stop_sequence", ";")
