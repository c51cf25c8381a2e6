"""A call's arguments stream as they are written, in each API that can say so."""

import json

import anthropic
import pytest

from scripted import WEATHER, chat_model, saying, user

TAGS = ("<tool_call>", "</tool_call>")
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Call with <tool_call>\n"
    '{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
CITIES = [{"city": "Oslo"}, {"city": "Zürich"}]
OTHER = {"type": "function", "function": {"name": "other"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    markers = ("<|im_start|>", "<|im_end|>", *TAGS)
    with chat_model(tmp_path_factory.mktemp("m"), markers, TEMPLATE, words=TAGS) as model:
        yield model


@pytest.fixture
def two_calls(model, steer):
    texts = [json.dumps({"name": "weather", "arguments": a}, ensure_ascii=False) for a in CITIES]
    parts = [part for text in texts for part in (TAGS[0], f"\n{text}\n", TAGS[1], "\n")]
    steer(lambda: saying(model, "Looking.", *parts[:-1]))


def test_chat_completions(client, two_calls):
    ask = {"model": "m", "messages": user("Hi"), "tools": [WEATHER]}
    with client.chat.completions.stream(**ask) as stream:
        deltas = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    assert (message.content, len(deltas) > 10) == ("Looking.", True)
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls
    ]
    assert calls == [("weather", city) for city in CITIES]


def test_responses_leave_out_a_call_that_was_cut_short(client, two_calls):
    ask = {"model": "m", "input": "Hi", "tools": [{"type": "function", **WEATHER["function"]}]}
    with client.responses.stream(**ask) as stream:
        deltas = [e for e in stream if e.type == "response.function_call_arguments.delta"]
        whole = stream.get_final_response()
    assert len(deltas) > 10
    assert [json.loads(call.arguments) for call in whole.output[1:]] == CITIES
    limit = whole.usage.output_tokens - 8
    *events, last = client.responses.create(**ask, max_output_tokens=limit, stream=True)
    done = [e.item.status for e in events if e.type == "response.output_item.done"][1:3]
    assert done == ["completed", "incomplete"]
    assert [
        json.loads(i.arguments) for i in last.response.output if i.type == "function_call"
    ] == CITIES[:1]


def test_anthropics_messages(server, two_calls):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    tools = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]
    with client.messages.stream(
        model="m", messages=user("Hi"), tools=tools, max_tokens=200
    ) as stream:
        deltas = [event for event in stream if event.type == "input_json"]
        text, *calls = stream.get_final_message().content
    assert (text.text, [call.input for call in calls], len(deltas) > 10) == (
        "Looking.",
        CITIES,
        True,
    )


def test_allowed_tools(client):
    ask = {"model": "m", "parallel_tool_calls": False}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    got = client.chat.completions.create(
        **ask, messages=user("Hi"), tools=[OTHER, WEATHER], tool_choice=choice, store=True
    )
    assert [call.function.name for call in got.choices[0].message.tool_calls] == ["weather"]
    flat = [{"type": "function", **tool["function"]} for tool in (OTHER, WEATHER)]
    choice = {"type": "allowed_tools", "mode": "required", "tools": flat[1:]}
    got = client.responses.create(**ask, input="Hi", tools=flat, tool_choice=choice)
    assert [call.name for call in got.output] == ["weather"]


def test_logprobs_line_up_with_the_content(client, two_calls):
    ask = {"model": "m", "messages": user("Hi"), "tools": [WEATHER], "logprobs": True}
    whole = client.chat.completions.create(**ask).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
    for choices in (whole, chunks):
        entries = [
            entry for choice in choices if choice.logprobs for entry in choice.logprobs.content
        ]
        assert "".join(entry.token for entry in entries) == "Looking."
