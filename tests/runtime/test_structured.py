import json
import sys

import jsonschema
import pytest

import nopal
from nopal.testing import tiny_model
from scripted import WEATHER, chatml_file, mistral_file, saying, user

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "âge": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "âge", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dog"]}},
}
ENROL = {"type": "function", "function": {"name": "enrol", "parameters": PERSON}}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf", context=2048)
    with nopal.load(path, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    with nopal.load(mistral_file(tmp_path_factory.mktemp("m") / "m.gguf"), threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    names = "begin_of_text start_header_id end_header_id eot_id eom_id python_tag"
    tiny = tiny_model("llama", context=2048, control_tokens=[f"<|{n}|>" for n in names.split()])
    with nopal.load(tiny.write(tmp_path_factory.mktemp("m") / "m.gguf"), threads=1) as model:
        yield model


@pytest.fixture(params=["plain", "mistral", "llama3"])
def model(request):
    return request.getfixturevalue(request.param)


def fitting(schema):
    return {"type": "json_schema", "schema": schema}


@pytest.mark.parametrize(
    "shape",
    [
        {"type": "json_schema", "json_schema": {"name": "p", "strict": True, "schema": PERSON}},
        {"type": "json_schema", "json_schema": PERSON},
        {"type": "json_schema", "schema": PERSON},
        {"type": "json_object", "schema": PERSON},
    ],
)
def test_a_model_that_likes_newlines_writes_json_that_ends_at_its_brace(plain, shape):
    bias = {plain.tokenizer.token_id(space): 100 for space in ("<0x0A>", "<0x09>", "▁")}
    for seed in range(5):
        reply = plain.chat(user("Hi"), response_format=shape, logit_bias=bias, seed=seed)
        jsonschema.validate(json.loads(reply.text), PERSON)
        assert (reply.text[0], reply.text[-1], reply.finish_reason) == ("{", "}", "stop")


def test_random_weights_always_fit_the_schema(plain):
    for seed in range(20):
        reply = plain.generate("Hi", response_format=fitting(PERSON), seed=seed, temperature=5)
        jsonschema.validate(json.loads(reply.text), PERSON)


@pytest.mark.parametrize(
    ("shape", "text"),
    [({"type": "json_object"}, '{"a": [1,2]}'), (fitting({"type": "integer"}), "12")],
)
def test_what_fits_is_left_as_the_model_wrote_it(plain, shape, text):
    reply = plain.chat(user("Hi"), response_format=shape, **saying(plain, text.encode()))
    assert (reply.text, reply.finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (fitting({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (fitting({"not": {"type": "string"}}), "not"),
        (fitting({"properties": {"a": {"items": {"not": {}}}}}), "not at #/properties/a/items"),
        (fitting({"$defs": {"d": {"if": {}}}, "$ref": "#/$defs/d"}), r"if at #/\$defs/d"),
        (fitting({"oneOf": [{"type": "string"}, {"maxLength": 3}]}), "oneOf at #: .*anyOf"),
        (fitting({"properties": {"a": {"type": "int"}}}), "type at #/properties/a: .*int"),
        (fitting({"type": "string", "maxLength": 1.5}), "maxLength at #"),
        ({"type": "regex", "regex": "(a"}, "unclosed"),
        ({"type": "regex"}, "must be a string"),
        ({"type": "choice", "choices": "ab"}, "list of strings"),
        ({"type": "choice", "choices": ["a", ""]}, "empty"),
        ({"type": "grammar", "grammar": "root ::= absent"}, "GBNF.*absent"),
        ({"type": "grammar", "grammar": "root ::= " + "(" * 900}, "nested"),
        ({"type": "grammar", "grammar": 'start: "a"\nb: absent c:'}, "line 2"),
        ({"type": "grammar", "grammar": 'start: %json {"type": "null"}'}, "%json"),
        ({"type": "regex", "regex": "a" * 70_000}, "limit"),
        (fitting({"items": {"pattern": "a" * 70_000}}), "#/items.*limit"),
        (fitting({"required": [f"p{n}" for n in range(2001)]}), "limit"),
        (int, "pydantic"),
        (fitting({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (fitting({"type": "string", "pattern": "(?<=a)b"}), "look-around"),
        (fitting({"$ref": "#/$defs/missing"}), "missing"),
        (fitting({"x-guidance": {"lenient": True}}), "x-guidance"),
        (fitting({"const": {1, 2}}), "not JSON"),
        (fitting("{}"), "must be a dict"),
        ({"type": "json_schema"}, "needs a schema"),
        ({"type": "json_object", "shema": {}}, "shema"),
        (PERSON, "json_schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(plain, capfd, shape, cause):
    with pytest.raises(nopal.InputError, match=f"response_format.*{cause}"):
        plain.chat(user("Hi"), response_format=shape, stream=True)
    assert capfd.readouterr() == ("", "")


def test_a_stop_string_may_not_cut_json(plain):
    reply = plain.chat(user("Hi"), response_format=fitting(PERSON), stop=["}", '"'], seed=0)
    jsonschema.validate(reply.parsed, PERSON)


def test_without_llguidance_the_error_says_what_to_install(plain, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with nopal.load(plain.path) as new, pytest.raises(nopal.NopalError, match="install llguidance"):
        new.chat(user("Hi"), response_format=fitting(PERSON))


def test_a_forced_call_fits_its_schema_and_its_result_goes_back(model):
    choice, session = {"type": "function", "function": {"name": "enrol"}}, model.session()
    reply = session.chat(user("Hi"), tools=[WEATHER, ENROL], tool_choice=choice, seed=0)
    (call,) = reply.tool_calls
    assert (call.name, reply.text, reply.finish_reason) == ("enrol", "", "tool_calls")
    jsonschema.validate(call.arguments, PERSON)
    result = {"role": "tool", "tool_call_id": call.id, "content": "enrolled"}
    session.chat([*user("Hi"), reply.message, result], max_tokens=0)
    assert "enrolled" in model.tokenizer.decode(session.tokens)


def test_a_required_call_is_to_any_of_the_tools(model):
    tools = {"weather": WEATHER, "enrol": ENROL}
    options = {"tools": list(tools.values()), "tool_choice": "required", "temperature": 50}
    options["parallel_tool_calls"] = False
    names = set()
    for seed in range(12):
        (call,) = model.chat(user("Hi"), seed=seed, min_p=0, top_p=1, **options).tool_calls
        jsonschema.validate(call.arguments, tools[call.name]["function"]["parameters"])
        names.add(call.name)
    assert names == tools.keys()


def test_a_tool_without_parameters_gets_no_arguments(model):
    tools = [{"type": "function", "function": {"name": "now"}}]
    assert model.chat(user("Hi"), tools=tools, tool_choice="required").tool_calls[0].arguments == {}


def test_a_call_that_is_cut_short_is_no_call(model):
    reply = model.chat(user("Hi"), tools=[ENROL], tool_choice="required", max_tokens=3)
    assert (reply.tool_calls, reply.finish_reason) == ([], "length")


@pytest.mark.parametrize("lead", [[], ["▁Hello"]])
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_calls_come_back_parsed_and_are_not_streamed_as_text(mistral, lead, parallel, count):
    script = saying(mistral, *lead, "[TOOL_CALLS]", f" [{CALL}, {CALL}]")
    options = {"tools": [WEATHER], "parallel_tool_calls": parallel, "stop": "}"}
    stream = mistral.chat(user("Hi"), stream=True, **options, **script)
    assert "".join(piece.text for piece in stream) == stream.reply.text == "Hello" * len(lead)
    assert stream.reply.finish_reason == "tool_calls"
    calls = stream.reply.tool_calls
    assert [(call.name, call.arguments) for call in calls] == [
        ("weather", {"city": "Oslo"})
    ] * count


@pytest.mark.parametrize("text", ["[{oops", f"[{CALL.replace('weather', 'other')}]"])
def test_a_malformed_call_comes_back_as_text(mistral, text):
    reply = mistral.chat(user("Hi"), tools=[WEATHER], **saying(mistral, "[TOOL_CALLS]", text))
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


def test_a_strict_tool_is_constrained_once_the_model_starts_a_call(mistral):
    strict = {"type": "function", "function": {**ENROL["function"], "strict": True}}
    reply = mistral.chat(user("Hi"), tools=[strict], **saying(mistral, "[TOOL_CALLS]", "nonsense"))
    jsonschema.validate(reply.tool_calls[0].arguments, PERSON)
    assert mistral.chat(user("Hi"), tools=[strict], **saying(mistral, "▁Hello")).text == "Hello"


def test_with_tools_and_a_schema_the_reply_is_a_call_or_json(mistral):
    options = {"tools": [WEATHER], "response_format": fitting(PERSON)}
    reply = mistral.chat(user("Hi"), **options, **saying(mistral, "[TOOL_CALLS]", f"[{CALL}]"))
    assert reply.tool_calls[0].name == "weather"
    for words in (["▁Hello"], []):
        reply = mistral.chat(user("Hi"), **options, **saying(mistral, *words))
        jsonschema.validate(json.loads(reply.text), PERSON)


def test_tool_choice_none_leaves_the_tools_out(model):
    reply = model.chat(user("Hi"), tools=[WEATHER], tool_choice="none", max_tokens=0)
    assert reply.stats.prompt_tokens == len(model.chat_tokens(user("Hi")))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [WEATHER], "tool_choice": "weather"}, "tool_choice must be"),
        ({"tools": [WEATHER], "tool_choice": {"function": {"name": "x"}}}, "not in tools"),
    ],
)
def test_a_bad_use_of_tools_is_refused(plain, options, cause):
    with pytest.raises(nopal.InputError, match=cause):
        plain.chat(user("Hi"), **options)


def test_a_call_needs_no_marker_where_the_family_allows_that(llama3):
    call = CALL.replace("arguments", "parameters")
    reply = llama3.chat(user("Hi"), tools=[WEATHER], **saying(llama3, call))
    assert (reply.text, reply.tool_calls[0].arguments) == ("", {"city": "Oslo"})
    stream = llama3.chat(user("Hi"), tools=[WEATHER], stream=True, **saying(llama3, '{"nab'))
    assert [piece.text for piece in stream] == ['{"nab']
