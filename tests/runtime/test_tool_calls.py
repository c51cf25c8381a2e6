import jsonschema
import pytest

from dialects import ARGUMENTS, DIALECTS, HARMONY, IM, JSON, TIDE, TOOLS, template
from scripted import CHATML, chat_model, prompt_of, said, user

BOTH = [("tide", ARGUMENTS), ("now", {})]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
START, END, CHANNEL, MESSAGE, CONSTRAIN, CALL, RETURN = HARMONY
THOUGHT = [CHANNEL, "analysis", MESSAGE, "Hm.", END, START, "assistant"]


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.fixture(scope="module", params=DIALECTS)
def speaker(request, tmp_path_factory):
    dialect = DIALECTS[request.param]
    markers = (*IM, *dialect.markers, "<think>", "</think>")
    with chat_model(tmp_path_factory.mktemp("m"), markers, template(dialect.shown)) as model:
        yield model, dialect.calls


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    source = "{# <|channel|> functions. tool_calls #}{{ tools }}<|start|>assistant"
    with chat_model(tmp_path_factory.mktemp("m"), HARMONY, source) as model:
        yield model


def test_several_calls_are_read_with_a_thought_and_prose_around_them(speaker):
    model, written = speaker
    script = ["<think>", "Hm.", "</think>", "I will {look}.\n\n", *written, "\nOne moment."]
    reply = said(model, *script, tools=TOOLS)
    assert (calls(reply), reply.finish_reason) == (BOTH, "tool_calls")
    assert (reply.reasoning, reply.text) == ("Hm.", "I will {look}.\n\nOne moment.")
    assert len({call.id for call in reply.tool_calls}) == 2


def test_calls_alone_leave_no_text_and_go_back_into_the_prompt(speaker):
    model, written = speaker
    reply = said(model, "\n", *written, tools=TOOLS)
    assert (calls(reply), reply.text) == (BOTH, "")
    results = [{"role": "tool", "content": f"R{n}"} for n in range(2)]
    prompt = prompt_of(model, [*user("Hi"), reply.message, *results], tools=TOOLS)
    history = prompt.partition("Hi<|im_end|>")[2]
    assert (
        0 < history.index("tide") < history.index("a'b") < history.index("R0") < history.index("R1")
    )


def test_text_that_is_no_call_comes_back_whole(speaker):
    model, written = speaker
    text = 'A [list], <tool, ```code``` and {"name": "Ann"} {"name": "tide", "age": 3}\n'
    assert said(model, text, tools=TOOLS).text == text
    other = said(model, *written, tools=[{"function": {"name": "other"}}])
    assert (other.tool_calls, "tide" in other.text) == ([], True)


@pytest.mark.parametrize("tools", [TOOLS, TOOLS[:1]])
def test_a_forced_call_follows_the_thought(speaker, tools):
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    reply = said(speaker[0], "<think>", "Hm.", "</think>", "\n", **options)
    ((name, arguments),) = calls(reply)
    jsonschema.validate(arguments, TIDE if name == "tide" else {"const": {}})
    assert (reply.reasoning, reply.text) == ("Hm.", "")


def test_a_strict_call_fits_its_schema_whatever_the_model_wants(speaker):
    model, written = speaker
    wrong = [part.replace("3", "-300") for part in written]
    reply = said(model, "Well.", *wrong, tools=STRICT[:1], parallel_tool_calls=False)
    jsonschema.validate(reply.tool_calls[0].arguments, TIDE)
    assert (reply.text, len(reply.tool_calls)) == ("Well.", 1)


def test_strict_calls_may_be_several(tmp_path):
    model = chat_model(tmp_path, (*IM, "<tool_call>", "</tool_call>"), template("<tool_call>"))
    written = [
        p.replace('"now"', '"now", "arguments": {}') for p in DIALECTS["json in markers"].calls
    ]
    assert calls(said(model, *written, tools=STRICT)) == BOTH


def test_json_with_a_name_is_an_answer_unless_it_names_a_tool(tmp_path):
    model = chat_model(tmp_path, IM, CHATML)
    shape = {"type": "json_schema", "schema": {"properties": {"name": {"type": "string"}}}}
    options = {"tools": TOOLS, "response_format": shape}
    assert said(model, '{"name": "Ann", "more": 1}', **options).parsed == {"name": "Ann"}
    assert calls(said(model, '{"name": "now"}', **options)) == [("now", {})]


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_a_call_on_a_channel(channels, tools):
    call = [CHANNEL, "commentary to=functions.tide ", CONSTRAIN, "json", MESSAGE, JSON, CALL]
    preamble = [CHANNEL, "commentary", MESSAGE, "Looking.", END, START, "assistant"]
    reply = said(channels, *call, tools=tools)
    assert (calls(reply), reply.text) == (BOTH[:1], "")
    reply = said(channels, *THOUGHT, *preamble, *call, tools=tools)
    assert (reply.reasoning, reply.text, len(reply.tool_calls)) == ("Hm.", "Looking.", 1)


def test_a_recipient_may_come_before_the_channel(channels):
    call = [" to=functions.tide", CHANNEL, "commentary json", MESSAGE, JSON, CALL]
    assert calls(said(channels, *THOUGHT, *call, tools=TOOLS)) == BOTH[:1]


@pytest.mark.parametrize("script", [THOUGHT, ["x"]])
@pytest.mark.parametrize("tools", [TOOLS, TOOLS[:1]])
def test_a_forced_call_on_a_channel(channels, script, tools):
    options = {"tools": tools, "tool_choice": "required"}
    assert len(said(channels, *script, **options).tool_calls) == 1
    lead = "analysis<|message|>Hm.<|end|>" if script is THOUGHT else ""
    expected = f"{lead}<|start|>assistant<|channel|>commentaryto=functions."
    assert expected in prompt_of(channels, user("Hi"), *script, **options)


def test_channels_part_the_thought_from_the_answer(channels):
    final = [CHANNEL, "final", MESSAGE]
    reply = said(channels, *THOUGHT, *final, "[4]", RETURN, "more")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "[4]", "stop")
    assert said(channels, "No header.").text == "No header."
    fitting = {"response_format": {"type": "json_schema", "schema": {"const": [4]}}}
    for script in [*THOUGHT, *final, "[4]"], [*THOUGHT, "junk"], THOUGHT[:4], ["junk"]:
        assert said(channels, *script, **fitting).parsed == [4]
        assert "assistant<|channel|>final<|message|>[" in prompt_of(
            channels, user("Hi"), *script, **fitting
        )


def test_a_second_template_serves_requests_with_tools(tmp_path):
    second = {"tokenizer.chat_template.tool_use": "TOOLS" + template("<tool_call>")}
    model = chat_model(tmp_path, IM, CHATML, metadata=second)
    assert not prompt_of(model, user("Hi")).startswith("TOOLS")
    assert prompt_of(model, user("Hi"), tools=TOOLS).startswith("TOOLS")
    assert calls(said(model, *DIALECTS["json in printed tags"].calls, tools=TOOLS)) == BOTH


def test_a_history_is_fitted_to_what_its_template_can_take(tmp_path):
    source = (
        "{# <|channel|> functions. #}{% for t in tools %}{{ '(' + t.function.description }})"
        "{% endfor %}{% for m in messages %}{{ m.thinking }}/"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }};{% endfor %}"
    )
    model = chat_model(tmp_path, HARMONY, source)
    called = [{"function": {"name": name}} for name in ("tide", "now")]
    messages = [*user("U"), {"role": "assistant", "content": "A", "tool_calls": called}]
    messages += [{"role": "tool", "content": f"R{n}"} for n in range(2)]
    assert prompt_of(model, messages, tools=TOOLS) == "()()/U;A/tide;/R0;/now;/R1;"
    assert prompt_of(model, user("U")) == "/U;"
