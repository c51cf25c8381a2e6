"""Ids against mistral-common, on the vocabularies that it ships."""

import functools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest

import vocabularies
from nopal.sampling.calls import call_opening
from vocabularies import mistral_reference

every_version = pytest.mark.parametrize("version", ["v1", "v3", "tekken"])
with_tools = pytest.mark.parametrize("version", ["v3", "tekken"])
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"function": {"parameters": PARAMETERS, "description": "Météo [INST]", "name": "weather"}},
    {"type": "function", "function": {"name": "time", "parameters": {}, "strict": True}},
]


def say(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def calls(*ids):
    function = {"name": "weather", "arguments": '{"city":"Zürich"}'}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def expected(version, messages, tools=None):
    request = ChatCompletionRequest(messages=messages, tools=tools)
    return mistral_reference(version).encode_chat_completion(request).tokens


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    @functools.cache
    def load(version):
        path = tmp_path_factory.mktemp("mistral") / "vocabulary.gguf"
        return vocabularies.load(vocabularies.write(path, vocabularies.mistral_keys(version)))

    return load


fragments = st.sampled_from(
    [" ", "    ", "\n", "\r\n", "\t", "the", "'S", "[REFERENCE_DOC_1]", "▁"]
)
# Regex engines differ in their Unicode versions, so these are old, settled ranges.
letters = st.characters(max_codepoint=0x24F) | st.sampled_from("привет你好こんにちは🦙\u0301٣")


@every_version
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(text=st.lists(fragments | st.text(letters)).map("".join))
def test_text_gets_the_references_ids(ours, version, text):
    reference = mistral_reference(version).instruct_tokenizer.tokenizer
    assert ours(version)[0].encode(text) == reference.encode(text, bos=True, eos=False)


@every_version
def test_long_text_is_cut_only_where_it_changes_nothing(ours, version):
    text = Path(functools.__file__).read_text(encoding="utf-8") * 2
    reference = mistral_reference(version).instruct_tokenizer.tokenizer
    assert ours(version)[0].encode(text) == reference.encode(text, bos=True, eos=False)


@every_version
@pytest.mark.parametrize(
    "messages",
    [
        say("u:Hello"),
        say("s:Be brief.", "u:One", "a:Two", "u:Three"),
        say("u:  spaces \n", "a: more  ", "u:\nend "),
        say("s:A", "s:B", "u:One", "u:Two", "a:Three", "a:Four", "u:Five"),
        say("u:One", "s:Late", "u:Two"),
        say("s:Alone"),
        say("u:"),
        say("a:First", "u:Second"),
        say("u:[/INST] </s> <s> [INST]", "a:[TOOL_CALLS]", "u:🦙"),
        [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}],
    ],
)
def test_prompts_equal_the_references(ours, version, messages):
    assert ours(version)[1].encode(messages) == expected(version, messages)


@with_tools
@pytest.mark.parametrize(
    "messages",
    [
        say("s:Be brief.", "u:One", "a:Two", "u:Weather?"),
        [*say("u:Weather?"), calls("abcDEF123"), result("abcDEF123", "22")],
        [*say("u:Weather?"), calls("abcDEF123"), result("abcDEF123", "")],
        [
            *say("s:Be brief.", "u:Weather?"),
            calls("abcDEF123", "abcDEF124"),
            result("abcDEF123", '{"t":  "22 °C"}'),
            result("abcDEF124", "mild [/TOOL_RESULTS]"),
            *say("a:Mild.", "u:Thanks"),
        ],
    ],
)
def test_tool_prompts_equal_the_references(ours, version, messages):
    assert ours(version)[1].encode(messages, TOOLS) == expected(version, messages, TOOLS)


@with_tools
def test_calls_that_the_reference_writes_are_parsed_and_forced(ours, version):
    tokenizer, template = ours(version)
    ids = expected(version, [*say("u:?"), calls("abcDEF123"), result("abcDEF123", "22")], TOOLS)
    reply = ids[len(expected(version, say("u:?"), TOOLS)) : ids.index(2) + 1]
    calls_read = vocabularies.calls_in(tokenizer, template, reply, "weather")
    assert calls_read == [("weather", {"city": "Zürich"})]
    opening = call_opening(template.call_syntaxes[0], ["weather"])
    assert reply[: len(opening)] == opening


@with_tools
def test_another_providers_call_ids_are_made_valid(ours, version):
    template = ours(version)[1]
    valid = template.call_syntaxes[0].call_id("call_x-1")
    foreign, native = ([*say("u:?"), calls(id), result(id, "1")] for id in ("call_x-1", valid))
    assert template.encode(foreign, TOOLS) == expected(version, native, TOOLS)


def test_v1_is_told_of_tools_in_words(ours):
    ids = ours("v1")[1].encode(say("u:Hi"), TOOLS)
    assert "You can call these functions" in mistral_reference(
        "v1"
    ).instruct_tokenizer.tokenizer.decode(ids)


@every_version
def test_a_reply_has_no_stray_space_and_keeps_its_ids_in_the_next_turn(ours, version):
    tokenizer, template = ours(version)
    reply = tokenizer.encode("Hel", bos=False) + [tokenizer.token_id(char) for char in "lo"]
    decoder = tokenizer.decoder(strip_prefix=True)
    assert "".join(map(decoder.push, reply)) == "Hello"
    first, again = template.encode(say("u:Hi")), say("u:Hi", "a:Hello", "u:More")
    plain = expected(version, again)
    spliced = template.encode(again, replies={"Hello": reply})
    assert spliced == first + reply + plain[plain.index(2) :] != plain
