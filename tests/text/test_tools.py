import json

import pytest

from nopal.errors import InputError
from nopal.plugin.text import ChatTemplate, ToolSyntax
from nopal.sampling.calls import call_opening
from vocabularies import LLAMA3_MARKERS, PHI_MARKERS, calls_in, shown, tiny_bpe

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
    ("reply", "expected"),
    [
        ('{"name": "f", "parameters": {"a": 1}}<|eot_id|>', [{"a": 1}]),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": "{}"}', [{}]),
        ('{"name": "f", "parameters": {}}; {"name": "f", "parameters": {"a": 2}}', [{}, {"a": 2}]),
        ('{"name": "f", "parameters": {"a": 1', []),
        ('{"name": "f", "parameters": {"a": NaN}}', []),
        ('{"name": "f", "parameters": {}} and so on', [{}]),
        ('Well. {"name": "f"}', [{}]),
        ('<|python_tag|>{"parameters": {"a": 1}, "name": "f"}', [{"a": 1}]),
        (r'{"name": "f", "parameters": {"a": "\ud83e\udd99\d"}}', [{"a": "\N{LLAMA}\\d"}]),
        (r'{"name": "f", "parameters": {"a": "\ud83e"}}', []),
        ('{"name": "f", "parameters": {"a": 1e999}}', []),
        ('{"name": "g", "parameters": {}}', []),
        ('{"name": "f", "age": 3}', []),
        ("<|python_tag|>print(1)", []),
        ("<|python_tag|>" + "[" * 5000, []),
    ],
    ids=lambda value: str(value)[:40],
)
def test_calls_are_parsed_and_anything_malformed_is_left_as_text(llama, reply, expected):
    tokenizer, template = llama
    calls = calls_in(tokenizer, template, ids(tokenizer, reply), "f")
    assert [arguments for _, arguments in calls] == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"marker": "<|python_tag|>", "array": True, "id_length": 9},
        {"marker": "<|python_tag|>", "bare": True, "arguments": "parameters"},
        {"marker": "<|python_tag|>", "end_marker": "<|eom_id|>"},
    ],
)
def test_a_call_is_read_from_its_opening_to_its_arguments(llama, options):
    tokenizer, _ = llama
    syntax = ToolSyntax(tokenizer, **options)
    template = ChatTemplate(tokenizer, lambda messages, tools: [], tool_syntax=syntax)
    written = call_opening(syntax, ['f"é']) + ids(tokenizer, ' {"a": {}}')
    assert calls_in(tokenizer, template, written, 'f"é') == [('f"é', {"a": {}})]


def test_a_model_with_no_tool_format_is_told_of_them_in_words(build):
    tokenizer, template = build(tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "phi3")
    system, rest = shown(tokenizer, template.encode(TALK, TOOLS)).split("⟦<|end|>⟧", 1)
    assert system.startswith("⟦<|system|>⟧")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert rest == (
        '⟦<|user|>⟧U⟦<|end|>⟧⟦<|assistant|>⟧{"name": "f", "arguments": {"a": "é"}}⟦<|end|>⟧'
        "⟦<|user|>⟧Result of f: <|eot_id|><|end|>⟦<|end|>⟧⟦<|assistant|>⟧"
    )
    assert shown(tokenizer, template.encode(TALK)) == rest
    assert template.dialect.calls == ()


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
