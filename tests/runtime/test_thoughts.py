import pytest

import nopal
from dialects import IM
from scripted import CHATML, chat_model, prompt_of, said, user

TAGS = ("<think>", "</think>")
SCRIPT = ("<think>", "\nmaybe <5>\n", "</think>", "\n\n4")
SWITCHED = CHATML + "{{ '<think></think>' if enable_thinking is false }}{{ mood }}"
OPENED = CHATML + "<think>{{ '\n' }}"
NUMBER = {"type": "json_schema", "schema": {"type": "integer", "minimum": 4, "maximum": 4}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with chat_model(tmp_path_factory.mktemp("m"), (*IM, *TAGS), SWITCHED) as model:
        yield model


def parts(reply):
    return reply.reasoning, reply.text


@pytest.mark.parametrize("think", [None, True, False])
def test_a_thought_between_control_tokens_is_never_dropped(model, think):
    reply = said(model, *SCRIPT, think=think)
    assert parts(reply) == ("maybe <5>", "4")
    assert reply.message == {"role": "assistant", "content": "4", "reasoning_content": "maybe <5>"}
    assert reply.stats.reasoning_tokens == len(SCRIPT[1]) + 2


def test_thoughts_that_are_late_cut_short_or_absent(model):
    assert parts(said(model, "a", "<think>", "b", "</think>", "c")) == ("b", "a\n\nc")
    assert parts(said(model, *SCRIPT, max_tokens=4)) == ("ma", "")
    reply = said(model, "\n4 <think>\n")
    assert reply.message == {"role": "assistant", "content": "\n4 <think>\n"}


@pytest.mark.parametrize(("markers", "words"), [((), ()), (TAGS, TAGS)])
def test_printed_tags_stay_in_the_text_unless_asked(tmp_path, markers, words):
    model = chat_model(tmp_path, (*IM, *markers), CHATML, words=words)
    assert parts(said(model, *SCRIPT)) == ("", "".join(SCRIPT))
    assert parts(said(model, *SCRIPT, think=True)) == ("maybe <5>", "4")
    assert parts(said(model, "<thin", think=True)) == ("", "<thin")
    assert parts(said(model, *SCRIPT, think=True, response_format=NUMBER)) == ("maybe <5>", "4")


def test_a_thought_that_the_template_opened(tmp_path):
    model = chat_model(tmp_path, (*IM, *TAGS), OPENED)
    assert parts(said(model, *SCRIPT[1:])) == ("maybe <5>", "4")
    assert prompt_of(model, user("Hi"), think=False).endswith("<think>\n\n</think>\n\n")
    assert parts(said(model, "4", think=False)) == ("", "4")


def test_options_reach_the_template_as_text(model):
    assert prompt_of(model, user("Hi"), think=False).endswith("<think></think>")
    assert prompt_of(model, user("Hi"), template_options={"mood": "calm"}).endswith("\ncalm")
    session = model.session()
    session.chat(user("Hi"), template_options={"mood": "<think>"}, max_tokens=0)
    assert model.tokenizer.token_id("<think>") not in session.tokens


@pytest.mark.parametrize(
    ("script", "thought"),
    [
        (SCRIPT, "maybe <5>"),
        ((*SCRIPT[:3], "no"), "maybe <5>"),
        (SCRIPT[:2], "maybe <5>"),
        (["no"], ""),
    ],
)
def test_a_schema_applies_after_the_thought(model, script, thought):
    reply = said(model, *script, response_format=NUMBER)
    assert (*parts(reply), reply.parsed, reply.finish_reason) == (thought, "4", 4, "stop")


def test_a_reply_with_tokens_taken_back_follows_from_its_logits(model):
    shape = {"type": "regex", "regex": "[a-z]{4}"}
    options = {"response_format": shape, "temperature": 0, "logprobs": True}
    reply = model.chat(user("Hi"), **options)
    direct = model.generate(model.chat_tokens(user("Hi")), **options)
    assert (reply.tokens, reply.logprobs) == (direct.tokens, direct.logprobs)


def test_a_stop_string_cuts_the_answer_or_ends_at_the_thoughts_end(model):
    assert parts(said(model, *SCRIPT, "\nmore", stop="\n")) == ("maybe <5>", "4")
    assert parts(said(model, *SCRIPT, "more", stop="m")) == ("maybe <5>", "4")
    assert parts(said(model, *SCRIPT, stop="</think>")) == ("maybe <5>", "")


@pytest.mark.parametrize(
    ("begun", "ending", "script", "expected"),
    [
        ({"reasoning_content": "So"}, "<think>\nSo", [" far", "</think>", "4"], (" far", "4")),
        ({"content": "<think>So"}, "<think>\nSo", ["</think>", "4"], ("", "4")),
        ({"content": "It", "reasoning": "So"}, "So\n</think>\n\nIt", [" is"], ("", " is")),
    ],
)
def test_a_thought_can_be_continued(model, begun, ending, script, expected):
    messages = [*user("Hi"), {"role": "assistant", **begun}]
    assert prompt_of(model, messages, continue_final_message=True).endswith(ending)
    assert parts(said(model, *script, messages=messages, continue_final_message=True)) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"think": "yes"}, "think must be"),
        ({"template_options": [1]}, "must be a dict"),
        ({"template_options": {"a": print}}, "JSON"),
        ({"template_options": {"messages": []}}, "cannot set 'messages'"),
        ({"think": True, "template_options": {"enable_thinking": False}}, "enable_thinking"),
        ({"continue_final_message": True}, "assistant"),
    ],
)
def test_bad_options_are_refused(model, options, cause):
    with pytest.raises(nopal.InputError, match=cause):
        model.chat(user("Hi"), **options)
