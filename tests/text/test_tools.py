import json

import pytest

from nopal.errors import InputError
from nopal.plugin.text import ToolSyntax
from vocabularies import LLAMA3_MARKERS, PHI_MARKERS, shown, tiny_bpe

TOOLS = [{"type": "function", "function": {"name": "f", "description": "<|eot_id|><|end|>"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":"é"}'}}
TALK = [
    {"role": "user", "content": "U"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "<|eot_id|><|end|>"},
]


@pytest.fixture
def llama(build):
    return build(tiny_bpe(*LLAMA3_MARKERS))


def ids(tokenizer, text):
    return tokenizer.encode(text, bos=False, special=True)


def test_llama31_is_given_tools_calls_and_results(llama):
    tokenizer, template = llama
    system, user, call, result, _ = shown(tokenizer, template.encode(TALK, TOOLS)).split(
        "⟦<|eot_id|>⟧"
    )
    assert "\n\nEnvironment: ipython\n" in system
    assert user.endswith(json.dumps(TOOLS[0], indent=4) + "\n\nU")
    assert call.endswith('assistant⟦<|end_header_id|>⟧\n\n{"name": "f", "parameters": {"a": "é"}}')
    assert result.endswith('ipython⟦<|end_header_id|>⟧\n\n"<|eot_id|><|end|>"')


def test_a_fine_tunes_template_is_given_tools_as_text(build):
    source = '{# ipython "parameters" #}{{ tools | tojson }}{{ messages[1:] | tojson }}'
    tokenizer, template = build(tiny_bpe(*LLAMA3_MARKERS), template=source)
    call = CALL | {"function": {"name": "f", "arguments": {"a": "é"}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": TALK[2]["content"], "tool_call_id": "1"},
    ]
    expected = json.dumps(TOOLS) + json.dumps(turns, ensure_ascii=False)
    assert shown(tokenizer, template.encode(TALK, TOOLS)) == f"⟦<|begin_of_text|>⟧{expected}"


@pytest.mark.parametrize(
    ("start", "verdict"),
    [
        ("", None),
        ('\n{ "na', None),
        ('{"name":', True),
        ('{"type": "function"', True),
        ("<|python_tag|>", True),
        ("Hi", False),
        ("Hi<|python_tag|>", False),
        ('{"city', False),
        ("\t" * 40, False),
    ],
)
def test_the_start_of_a_reply_tells_whether_it_is_a_call(llama, start, verdict):
    tokenizer, template = llama
    assert template.tool_syntax.is_call(ids(tokenizer, start)) is verdict


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"name": "f", "parameters": {"a": 1}}<|eot_id|>', [{"a": 1}]),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": "{}"}', [{}]),
        ('{"name": "f", "parameters": {}}; {"name": "f", "parameters": {"a": 2}}', [{}, {"a": 2}]),
        ('{"name": "f", "parameters": {"a": 1', []),
        ('{"name": "f", "parameters": {"a": NaN}}', []),
        ('{"name": "f", "parameters": {}} and so on', [{}]),
        ('Well. {"name": "f"}', [{}]),
        ('{"name": "g", "parameters": {}}', []),
        ('{"name": "f", "age": 3}', []),
        ("<|python_tag|>print(1)", []),
        ("<|python_tag|>" + "[" * 5000, []),
    ],
    ids=lambda value: str(value)[:40],
)
def test_calls_are_parsed_and_anything_malformed_is_left_as_text(llama, reply, expected):
    tokenizer, template = llama
    calls = template.tool_syntax.parse(ids(tokenizer, reply), ["f"])
    assert [call.arguments for call in calls] == expected
    assert len({call.id for call in calls}) == len(calls)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"marker": "<|python_tag|>", "array": True, "id_length": 9},
        {"marker": "<|python_tag|>", "bare": True, "arguments": "parameters"},
        {"marker": "<|python_tag|>", "end_marker": "<|eom_id|>"},
    ],
)
def test_a_forced_call_may_stop_right_after_its_arguments(llama, options):
    tokenizer, _ = llama
    syntax = ToolSyntax(tokenizer, **options)
    [call] = syntax.parse(syntax.open_call('f"é') + ids(tokenizer, '{"a": {}}'))
    assert (call.name, call.arguments) == ('f"é', {"a": {}})
    assert syntax.call_id(call.id) == call.id


def test_a_model_with_no_tool_format_is_told_of_them_in_words(build):
    tokenizer, template = build(tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "phi3")
    generic = template.with_generic_tools()
    system, rest = shown(tokenizer, generic.encode(TALK, TOOLS)).split("⟦<|end|>⟧", 1)
    assert system.startswith("⟦<|system|>⟧")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert rest == (
        '⟦<|user|>⟧U⟦<|end|>⟧⟦<|assistant|>⟧{"name": "f", "arguments": {"a": "é"}}⟦<|end|>⟧'
        "⟦<|user|>⟧Result of f: <|eot_id|><|end|>⟦<|end|>⟧⟦<|assistant|>⟧"
    )
    assert shown(tokenizer, template.encode(TALK)) == rest
    assert template.tool_syntax is None


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (TOOLS[0], "list of dicts"),
        ([{"name": "f"}], r"tools\[0\].function must be a dict"),
        ([{"type": "web_search"}], "web_search"),
        ([{"function": {}}], "name must be a string"),
        ([{"function": {"name": "f", "parameters": "none"}}], "parameters"),
        (TOOLS * 2, "repeats"),
        ([print], "JSON"),
    ],
)
def test_bad_tools_are_refused_by_name(llama, tools, cause):
    with pytest.raises(InputError, match=cause):
        llama[1].encode(TALK, tools)
