"""/v1/responses, through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from nopal.server.apis.responses import _Request
from scripted import WEATHER, endless, saying, user

TOOL = {"type": "function", **WEATHER["function"]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


def checked(events):
    """The types of events that the client's own models accept, with runs of one type joined."""
    assert [event.sequence_number for event in events] == [*range(len(events))]
    kinds = [EVENT.validate_python(e.to_dict()).type.removeprefix("response.") for e in events]
    return [kind for kind, last in zip(kinds, [None, *kinds], strict=False) if kind != last]


def test_create_equals_the_librarys_chat(model, client):
    options = {"seed": 1, "logit_bias": endless(model)}
    system = {"role": "system", "content": "Be brief."}
    expected = model.chat([system, *user("Hi")], max_tokens=6, **options)
    got = client.responses.create(
        model="m",
        instructions="Be brief.",
        input="Hi",
        max_output_tokens=6,
        store=True,
        metadata={"run": "7"},
        extra_body=options,
    )
    Response.model_validate(got.to_dict())
    assert (got.output_text, got.status, got.store) == (expected.text, "incomplete", False)
    assert (got.incomplete_details.reason, got.metadata) == ("max_output_tokens", {"run": "7"})
    assert (got.usage.input_tokens, got.usage.output_tokens) == (expected.stats.prompt_tokens, 6)


def test_a_stream_builds_its_final_response(model, client, steer):
    steer(lambda: saying(model, "Olá!"))
    with client.responses.stream(model="m", input="Hi") as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert (snapshots, final.output_text) == (["O", "Ol", "Olá", "Olá!"], "Olá!")
    assert checked(list(client.responses.create(model="m", input="Hi", stream=True))) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]


def test_an_empty_reply_is_still_a_message(model, client, steer):
    steer(lambda: saying(model))
    got = client.responses.create(model="m", input="Hi")
    assert ([item.type for item in got.output], got.output_text) == (["message"], "")


def test_parse_fills_a_pydantic_model(client):
    got = client.responses.parse(model="m", input="Hi", text_format=Weather)
    assert isinstance(got.output_parsed, Weather)
    with client.responses.stream(model="m", input="Hi", text_format=Weather) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Weather)


def test_a_function_is_called_and_its_output_goes_back(client):
    request = {"model": "m", "input": "Hi", "tool_choice": {"type": "function", "name": "weather"}}
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    with client.responses.stream(**request, tools=tools) as stream:
        streamed = stream.get_final_response()
    for got in (streamed, client.responses.parse(**request, tools=tools)):
        (call,) = got.output
        assert (call.name, got.status) == ("weather", "completed")
        assert call.parsed_arguments == Weather(**json.loads(call.arguments))
    assert checked(list(client.responses.create(**request, tools=[TOOL], stream=True))) == [
        *("created", "in_progress", "output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    again = client.responses.create(
        model="m", input=[*user("Hi"), call, result], max_output_tokens=1
    )
    assert again.usage.input_tokens > len(call.arguments)


def test_a_run_of_items_is_one_turn():
    def call(id):
        return {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": "Wait."},
        *map(call, "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        call("c"),
        {"role": "assistant", "content": "More"},
    ]
    function = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    a, b, c = ({"id": id, **function} for id in "abc")
    hi, wait, one, more = ({"type": "text", "text": text} for text in ("Hi", "Wait.", "1", "More"))
    assert _Request.of({"input": items}).messages() == [
        {"role": "user", "content": [hi]},
        {"role": "assistant", "content": [wait], "reasoning_content": "Hm", "tool_calls": [a, b]},
        {"role": "tool", "tool_call_id": "a", "content": [one]},
        {"role": "assistant", "content": [more], "tool_calls": [c]},
    ]


def test_truncation_drops_old_turns(client):
    turns = [*user("x" * 2000), {"role": "assistant", "content": "Yes"}, *user("Hi")]
    request = {"model": "m", "input": turns, "max_output_tokens": 1}
    assert client.responses.create(**request, truncation="auto").usage.input_tokens < 100
    with pytest.raises(openai.BadRequestError, match="the context holds 1024"):
        client.responses.create(**request)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "nothing is stored"),
        ({"conversation": "conv_1"}, "nothing is stored"),
        ({"background": True}, "background"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type .* 'web_search'"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input.0..type"),
        ({"input": user([{"type": "input_file"}])}, "input.0..content.0..type .* 'input_file'"),
        ({"input": user([{"type": "input_text"}])}, "input.0..content.0..text: Field required"),
        ({"input": 5}, "input: .* list"),
        ({"input": []}, "empty"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_what_cannot_be_honoured_gets_400(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(**{"model": "m", "input": "Hi"} | fields, stream=True)


@pytest.mark.parametrize("stream", [False, True])
def test_the_tools_that_codex_offers(model, client, steer, stream):
    def output(*parts, **fields):
        steer(lambda: saying(model, *parts))
        got = client.responses.create(model="m", tools=tools, stream=stream, **fields)
        if stream:
            checked(events := list(got))
            got = events[-1].response
        assert [tool.type for tool in got.tools] == ["namespace", "custom"]
        return got.output

    def calling(name, **arguments):
        return json.dumps({"name": name, "arguments": arguments})

    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]},
        {"type": "custom", "name": "patch"},
    ]
    hints = {"text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"]}
    calls = calling("sky__weather", city="Oslo"), "\n", calling("patch", input="+a\n")
    look, patch = output(*calls, input="Hi", **hints)
    assert (look.namespace, look.name) == ("sky", "weather")
    assert json.loads(look.arguments) == {"city": "Oslo"}
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+a\n")
    results = [
        {"type": f"{c.type}_output", "call_id": c.call_id, "output": "1"} for c in (look, patch)
    ]
    (answer,) = output("Done", input=[*user("Hi"), look, patch, *results])
    assert answer.content[0].text == "Done"
