import json
from datetime import date
from pathlib import Path

import pytest
import tokenizers
from jinja2 import Template

import vocabularies
from nopal.errors import InputError, ModelError, PluginError
from nopal.plugin.text import ChatTemplate, Marker
from vocabularies import LLAMA3_MARKERS, PHI_MARKERS, shown, tiny_bpe, tiny_spm

ROLES = "{% for m in messages %}<|{{ m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}"
OWN = ROLES + "<|assistant|>"
HI = [{"role": "user", "content": "Hi"}]
TALK = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
]


def prompt(built, messages, **options):
    tokenizer, template = built
    return shown(tokenizer, template.encode(messages, **options))


def header(role):
    return f"⟦<|start_header_id|>⟧{role}⟦<|end_header_id|>⟧\n\n"


FAMILIES = {
    "llama2": (
        (tiny_spm(), "llama"),
        "⟦<s>⟧ [INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A ⟦</s>⟧⟦<s>⟧ [INST] V [/INST]",
    ),
    "llama3": (
        (tiny_bpe(*LLAMA3_MARKERS[:5]), "llama"),
        "⟦<|begin_of_text|>⟧"
        + "".join(f"{header(m['role'])}{m['content']}⟦<|eot_id|>⟧" for m in TALK)
        + header("assistant"),
    ),
    "chatml": (
        (tiny_bpe("<|im_start|>", "<|im_end|>", pre="smollm"), "llama"),
        "".join(f"⟦<|im_start|>⟧{m['role']}\n{m['content']}⟦<|im_end|>⟧\n" for m in TALK)
        + "⟦<|im_start|>⟧assistant\n",
    ),
    "phi3": (
        (tiny_spm(*PHI_MARKERS, add_bos_token=False), "phi3"),
        "".join(f"⟦<|{m['role']}|>⟧ {m['content']}⟦<|end|>⟧" for m in TALK) + "⟦<|assistant|>⟧",
    ),
    "phi4": (
        (tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "phi3"),
        "".join(f"⟦<|{m['role']}|>⟧{m['content']}⟦<|end|>⟧" for m in TALK) + "⟦<|assistant|>⟧",
    ),
    "jinja": (
        (tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "other", OWN),
        "".join(f"⟦<|{m['role']}|>⟧{m['content']}⟦<|end|>⟧" for m in TALK) + "⟦<|assistant|>⟧",
    ),
    "jinja with spaces": (
        (
            tiny_spm(),
            "other",
            "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:",
        ),
        "⟦<s>⟧ system: S⟦</s>⟧ user: U⟦</s>⟧ assistant: A⟦</s>⟧ user: V⟦</s>⟧ assistant:",
    ),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_each_family_writes_its_format(build, family):
    file, expected = FAMILIES[family]
    assert prompt(build(*file), TALK) == expected


def test_tinyllama_without_a_template_is_known_by_name(write):
    built = vocabularies.load(write(tiny_spm()), {"general.name": "TinyLlama-1.1B-Chat"})
    assert prompt(built, HI) == "⟦<s>⟧ <|user|>\nHi⟦</s>⟧ \n<|assistant|>\n"


@every_family
def test_markers_in_a_message_stay_text(build, family):
    tokenizer, template = build(*FAMILIES[family][0])
    markers = "".join(
        tokenizer.token(id) for id in range(tokenizer.vocab_size) if tokenizer.is_control(id)
    )
    ids = template.encode([turn | {"content": markers} for turn in TALK])
    controls = [id for id in template.encode(TALK) if tokenizer.is_control(id)]
    assert [id for id in ids if tokenizer.is_control(id)] == controls
    assert tokenizer.decode(ids).count(markers) == len(TALK)


def test_a_marker_cannot_be_assembled_from_two_messages(build):
    source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    halves = [{"role": "user", "content": half} for half in ("a<|en \n", "d|>")]
    assert (
        prompt(build(tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "other", source), halves) == "a<|end|>"
    )


@every_family
def test_an_earlier_reply_keeps_its_generated_ids(build, family):
    tokenizer, template = build(*FAMILIES[family][0])
    reply = [tokenizer.token_id(char) for char in "Hi"] + tokenizer.encode("\n", bos=False)
    text, cached = tokenizer.decode(reply), template.encode(TALK[:2]) + reply
    again = [*TALK[:2], {"role": "assistant", "content": text}, TALK[3]]
    spliced = template.encode(again, replies={text: reply})
    assert spliced[: len(cached)] == cached != template.encode(again)[: len(cached)]
    assert (
        shown(tokenizer, spliced).split("Hi")[1].strip()
        == FAMILIES[family][1].split("A")[1].strip()
    )
    assert template.encode(again, replies={text: [*reply, tokenizer.eos_id]}) == spliced


def test_ids_are_not_spliced_when_they_would_change_the_prompts_text(build):
    _, template = build(tiny_bpe(*PHI_MARKERS), "other", OWN)
    assert template.encode(TALK, replies={"A": list(b"A STOP")}) == template.encode(TALK)
    forgetful = OWN.replace("m.content", "m.content.split('</think>')[-1]")
    _, template = build(tiny_bpe(*PHI_MARKERS), "other", forgetful)
    talk = [*HI, {"role": "assistant", "content": "hm</think>A"}, *HI]
    assert template.encode(talk, replies={"hm</think>A": list(b"hm</think>A")}) == template.encode(
        talk
    )


def test_end_tokens_are_a_set_whatever_the_header_names(build):
    def ends(*file):
        tokenizer, template = build(*file)
        return set(map(tokenizer.token, template.end_tokens))

    phi = ends(tiny_spm(*PHI_MARKERS, eos_token_id=3), "phi3")
    assert phi == {"<|endoftext|>", "<|end|>", "<|assistant|>", "</s>"}
    assert ends(tiny_bpe(*LLAMA3_MARKERS)) == {"<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}
    assert ends(tiny_spm("<over>", eot_token_id=3), "other") == {"</s>", "<over>"}


@pytest.mark.parametrize("architecture", ["phi3", "other"])
@pytest.mark.parametrize(
    ("start", "flag", "count"),
    [
        ("{{ bos_token }}", False, 1),
        ("", True, 1),
        ("{{ bos_token }}", True, 1),
        ("\n{{ bos_token }}", True, 1),
        ("", False, 0),
    ],
)
def test_bos_comes_once_from_the_template_or_the_flag(build, architecture, start, flag, count):
    source = start + OWN.replace("|>", "|>{{ '\n' }}")
    _, template = build(tiny_spm(*PHI_MARKERS, add_bos_token=flag), architecture, source)
    ids = template.encode(HI)
    assert ids.count(1) == ids[:1].count(1) == count


@pytest.mark.parametrize(
    "on_system", ["{{ raise_exception('Roles must alternate') }}", "{% continue %}"]
)
def test_system_text_reaches_a_template_that_rejects_or_drops_it(build, on_system):
    guard = "{% if m.role == 'system' %}" + on_system + "{% endif %}<|"
    source = OWN.replace("<|", guard, 1)
    custom = build(tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "other", source)
    assert prompt(custom, TALK).startswith("⟦<|user|>⟧S\n\nU⟦<|end|>⟧⟦<|assistant|>⟧A")
    assert prompt(custom, [*HI, TALK[0]]).startswith("⟦<|user|>⟧Hi\n\nS⟦<|end|>⟧")
    stock = build(tiny_bpe(*PHI_MARKERS, pre="gpt-4o"), "phi3", source)
    assert prompt(stock, TALK) == FAMILIES["phi4"][1]


def test_a_fine_tune_gets_its_own_template_and_a_stock_one_the_plugins(build):
    keys = tiny_spm("[INST]", "[/INST]")
    stock = (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    start = "⟦<s>⟧⟦[INST]⟧ U⟦[/INST]⟧ A⟦</s>⟧⟦[INST]⟧"
    assert prompt(build(keys, template=stock), TALK) == f"{start} S\n\nV⟦[/INST]⟧"
    own_system = stock.replace("{% endif", "{% else %}SYSTEM: {{ m.content }}{% endif")
    assert prompt(build(keys, template=own_system), TALK).startswith("⟦<s>⟧ SYSTEM: S⟦[INST]⟧")
    assert prompt(build(keys, template="Q: {{ messages[0].content }}"), HI) == "⟦<s>⟧ Q: Hi"


def test_templates_have_what_transformers_gives_them(build):
    source = """
  {% for m in messages %}
    {% generation %}{{ m | tojson }}{% endgeneration %}
    {% break %}
  {% endfor %}
{{ strftime_now('%Y') }}"""
    built = build(tiny_bpe(pre="gpt-4o"), "other", source)
    got = prompt(built, [{"role": "user", "content": "<é>"}, *HI])
    assert got == f'\n{{"role": "user", "content": "<é>"}}{date.today().year}'


@pytest.mark.parametrize("architecture", ["phi3", "other"])
@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("a\n{% if %}", ModelError, "line 2"),
        (7, ModelError, "no chat template"),
        ("{{ messages.a.b }}", ModelError, "UndefinedError"),
        ("{{ raise_exception('Say please') }}", InputError, "Say please"),
    ],
)
def test_a_broken_template_fails_only_on_chat(build, architecture, source, error, cause):
    tokenizer, template = build(tiny_spm(*PHI_MARKERS), architecture, source)
    assert tokenizer.decode(tokenizer.encode("Hi")) == "Hi"
    with pytest.raises(error, match=cause):
        template.encode(HI)


def test_a_file_without_a_template_points_to_raw_mode(build):
    with pytest.raises(ModelError, match="--raw"):
        build(tiny_spm(), "other")[1].encode(HI)


def test_a_plugins_faulty_format_is_reported(build):
    tokenizer, _ = build(tiny_spm())
    with pytest.raises(PluginError, match=r"chat_template.*int"):
        ChatTemplate(tokenizer, lambda messages, tools: [1]).encode(HI)
    with pytest.raises(ModelError, match="<absent>"):
        ChatTemplate(tokenizer, lambda messages, tools: [Marker("<absent>")]).encode(HI)


def test_developer_parts_and_null_content_are_understood(build):
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": None}]
    got = prompt(build(*FAMILIES["jinja"][0]), messages)
    assert got == "⟦<|system|>⟧a\n\nb⟦<|end|>⟧⟦<|user|>⟧⟦<|end|>⟧⟦<|assistant|>⟧"


def calling(arguments):
    function = {"name": "f", "arguments": arguments}
    return [{"role": "assistant", "tool_calls": [{"function": function}]}]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "list of dicts"),
        ([], "empty"),
        (["Hi"], r"messages\[0\] must be a dict"),
        ([*HI, {"role": "robot", "content": ""}], r"messages\[1\].role.*robot"),
        ([{"role": "user", "contnet": "Hi"}], "no content"),
        ([{"role": "user", "content": 1}], "content must be a string"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": "a" * (1 << 20)}] * 5, "limit"),
        ([{"role": "tool", "content": "1"}], "tool_call_id"),
        (calling([1]), "must be a dict"),
        *(
            ([{"role": "user", "content": "?", key: ["aGk="]}], f"{key}.*as parts of content")
            for key in ("images", "image_url", "audio", "input_audio", "videos", "files")
        ),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        ([{"role": "tool", "tool_call_id": "1", "content": [{"type": "image"}]}], "image"),
        (calling('{"a": "\\ud800"}'), "surrogate"),
        (calling({"a": {1}}), "cannot be written as JSON"),
        (calling('{"a":' * 100 + "1" + "}" * 100), "nested"),
    ],
)
def test_bad_messages_are_refused_by_name(build, messages, cause):
    with pytest.raises(InputError, match=cause):
        build(tiny_spm())[1].encode(messages)


@pytest.mark.real_weights
def test_smollm2_equals_its_hugging_face_tokenizer(build):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    reference = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    source = json.loads((Path(folder) / "tokenizer_config.json").read_bytes())["chat_template"]
    saved = json.loads((Path(folder) / "tokenizer.json").read_bytes())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    control = {token["id"] for token in saved["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if id in control else 1 for id in range(len(tokens))],
        "merges": saved["model"]["merges"],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer, template = build(keys, template=source)
    text = Path(json.decoder.__file__).read_text(encoding="utf-8") * 2 + " 12٣ I'LL é 你好🦙  \r\n"
    assert tokenizer.encode(text) == reference.encode(text).ids
    for messages in (HI, TALK):
        want = Template(source).render(messages=messages, add_generation_prompt=True)
        assert template.encode(messages) == reference.encode(want).ids
    assert template.end_tokens == {0, 2}
