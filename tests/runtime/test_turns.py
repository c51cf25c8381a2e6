import pytest

import nopal
from dialects import IM
from scripted import CHATML, MISTRAL_TOKENS, chat_model, prompt_of, said, user

SYSTEM = [{"role": "system", "content": "S"}]
STRICT = (
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('Take turns') if (m.role == 'user') != loop.index0 is even }}{% endfor %}"
)
PHI = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")


def assistant(text):
    return [{"role": "assistant", "content": text}]


def chatml(*turns):
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    return text + "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with chat_model(tmp_path_factory.mktemp("m"), IM, STRICT + CHATML) as model:
        yield model


@pytest.mark.parametrize(
    ("markers", "template", "ending"),
    [(IM, CHATML, "assistant\n1.\n"), (MISTRAL_TOKENS, None, "[/INST]1.\n"), ((), None, "]1.\n")],
)
def test_the_last_message_is_continued(tmp_path, markers, template, ending):
    model, messages = chat_model(tmp_path, markers, template), user("Hi") + assistant("1.\n")
    assert prompt_of(model, messages, continue_final_message=True).endswith(ending)
    assert said(model, "▁Hello", messages=messages, continue_final_message=True).text == " Hello"


def test_a_schema_covers_the_message_that_is_continued(model):
    options = {"continue_final_message": True, "response_format": {"type": "json_object"}}
    reply = said(model, "1}", messages=user("Hi") + assistant('{"a": '), **options)
    assert (reply.text, reply.parsed) == ("1}", {"a": 1})
    with pytest.raises(nopal.InputError, match="does not fit"):
        model.chat(user("Hi") + assistant("Sure"), **options)


def test_turns_of_one_role_are_joined_only_if_the_template_insists(model, tmp_path):
    messages = SYSTEM + user("a") + user("b")
    assert prompt_of(model, messages) == chatml("system\nS", "user\na\n\nb")
    assert prompt_of(model, assistant("a") + user("b")) == chatml(
        "user\n", "assistant\na", "user\nb"
    )
    lenient = chat_model(tmp_path, IM, CHATML)
    assert prompt_of(lenient, messages) == chatml("system\nS", "user\na", "user\nb")


@pytest.mark.parametrize(
    ("stop", "text"),
    [(IM[0], "a"), (IM[0] + "user", "a"), (IM[0] + "tool", "auser"), ("|", "auser")],
)
def test_a_stop_string_may_hold_a_control_token(model, stop, text):
    assert said(model, "a", IM[0], "user", stop=stop).text == text


@pytest.mark.parametrize(("architecture", "markers"), [("llama", MISTRAL_TOKENS), ("phi3", PHI)])
def test_a_chatml_fine_tune_with_no_template(tmp_path, architecture, markers):
    model = chat_model(tmp_path, (*markers, *IM), None, architecture=architecture)
    assert prompt_of(model, user("a")) == chatml("user\na")


@pytest.mark.parametrize(("dropped", "start"), [("system", "<|user|>S\n\na"), ("", "<|system|>S")])
def test_system_text_joins_the_first_turn_of_a_model_without_the_role(tmp_path, dropped, start):
    template = (
        f"{{% for m in messages if m.role != '{dropped}' %}}"
        "<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>{{ '\n' }}"
    )
    model = chat_model(tmp_path, PHI, template, architecture="phi3")
    assert prompt_of(model, SYSTEM + user("a")).startswith(start)


def test_the_template_can_be_overridden(tmp_path):
    source = "\ufeffQ:\r\n{{ messages[0].content }}"
    model = chat_model(tmp_path, MISTRAL_TOKENS, None, chat_template=source)
    assert prompt_of(model, user("a")) == "Q:\na"
    for source, cause in (
        ("chatml.jinja", "text of a Jinja"),
        ("\n{% if %}", "line 2"),
        (1, "string"),
    ):
        with pytest.raises(nopal.InputError, match=f"chat_template.*{cause}"):
            nopal.load(model.path, chat_template=source)


def test_a_prompt_far_past_the_context_is_not_counted_to_its_end(model):
    long = "我们去学校。" * 50_000
    for call in lambda: model.generate(long), lambda: model.chat(user(long), drop_old_turns=True):
        with pytest.raises(nopal.ContextError) as caught:
            call()
        assert model.context < caught.value.needed < len(long)
    talk = user(long[:9000]) + assistant("b") + user("c")
    assert model.chat(talk, drop_old_turns=True, max_tokens=0).stats.dropped_messages == 2


def test_the_files_sampling_defaults_yield_only_to_the_callers(tmp_path):
    model = chat_model(tmp_path, IM, CHATML, metadata={"general.sampling.temp": 0.0})

    def replies(**options):
        return {model.generate("a", max_tokens=6, seed=n, **options).text for n in range(4)}

    assert replies() == replies(temperature=None) == replies(temperature=0)
    assert len(replies(temperature=2)) > 1
    with pytest.warns(nopal.NopalWarning, match="general.sampling.top_p"):
        nopal.load(
            model.path, overrides={"general.sampling.top_p": 7.0, "general.sampling.top_k": -1}
        )


@pytest.mark.parametrize("kind", [1, 4])
def test_markers_that_a_file_types_as_words_are_the_templates_alone(tmp_path, kind):
    markers = (*IM, "<\uff5cUser\uff5c>")
    model = chat_model(tmp_path, markers, markers[2] + CHATML, words=markers, kind=kind)
    ids = model.chat_tokens(user("".join(markers)))
    assert [ids.count(model.tokenizer.token_id(marker)) for marker in markers] == [2, 1, 1]
    assert said(model, "a", IM[1], "b").text == "a"
