import inspect
import json
import re

import click
import pytest

import nopal
from commands import failure, invoke, output, parrot_file, parsed
from nopal.cli.run import run
from nopal.sampling.options import ReplySettings
from scripted import WEATHER, mistral_file, user

EXACT = ("-n", 6, "--temperature", 0, "--logprobs", 0)
TEXT = "Héllo 世界\nмир 🦙"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


def scores(*arguments, input=None):
    """The log-probabilities of a reply, which differ if anything in the prompt does."""
    return [e["logprob"] for e in parsed("run", *arguments, *EXACT, input=input)["logprobs"]]


def expected(call, prompt, **options):
    reply = call(prompt, max_tokens=6, temperature=0, logprobs=0, **options)
    assert reply.logprobs
    return [entry.logprob for entry in reply.logprobs]


def test_only_the_reply_is_on_stdout_and_stats_are_on_stderr(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "▁Bon", "jour")
    assert invoke("run", path, "Hi").stderr == ""
    result = invoke("run", path, "Hi", "--stats")
    assert result.stdout == "Bonjour\n"
    figures = r"first token [\d.]+ s \| prefill \d+ tokens, [\d.]+/s \| decode 2 tokens, [\d.]+/s"
    assert re.fullmatch(rf"{figures} \| context \d+/256 \| peak RAM [\d.]+ [MG]iB\n", result.stderr)
    assert output("run", path, "Hi", "--stop", "x", "--stop", "jo", "-n", -1) == "Bon\n"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3},
        {"top_k": 2},
        {"top_p": 0.2},
        {"min_p": 0.7},
        {"repeat_penalty": 0.2},
        {"repeat_penalty": 0.2, "repeat_last_n": 1},
        {"presence_penalty": -5},
        {"frequency_penalty": -5},
    ],
    ids=str,
)
def test_sampling_options_reach_the_sampler(path, model, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    tokens = parsed("run", path, "Hi", "-n", 20, "-s", 1, *flags)["tokens"]
    assert tokens == model.chat(user("Hi"), max_tokens=20, seed=1, **options).tokens
    assert tokens != model.chat(user("Hi"), max_tokens=20, seed=1).tokens


def test_help_states_the_librarys_defaults():
    stated = {
        option.name: float(found[1])
        for option in run.params
        if isinstance(option, click.Option)
        and (found := re.search(r"default: ([\d.]+)]", option.help))
    }
    assert (
        stated.pop("image_tokens")
        == inspect.signature(nopal.load).parameters["image_tokens"].default
    )
    assert len(stated) == 8
    assert stated == {name: getattr(ReplySettings.check({}, 1), name) for name in stated}


def test_minus_one_is_no_limit(path, model):
    flags = ("--top-k", -1, "--repeat-last-n", -1, "--repeat-penalty", 3, "--min-p", 0)
    options = {"top_k": 0, "repeat_last_n": 1024, "repeat_penalty": 3, "min_p": 0}
    tokens = parsed("run", path, "Hi", "-n", 90, "-s", 1, *flags)["tokens"]
    assert tokens == model.chat(user("Hi"), max_tokens=90, seed=1, **options).tokens


def test_a_template_comes_from_a_file(path, model, tmp_path):
    (file := tmp_path / "t.jinja").write_bytes(
        "Q:\r\n{{ messages[0].content }}".encode("utf-8-sig")
    )
    assert scores(path, "Hi", "--chat-template", file) == expected(model.generate, "Q:\nHi")


def test_template_options_and_thinking_reach_the_template(path, model, tmp_path):
    (file := tmp_path / "t.jinja").write_text("{{ enable_thinking }} {{ n + 1 }} {{ effort }}")
    flags = ("--no-think", "--template-option", "n=2", "--template-option", "effort=low")
    found = scores(path, "Hi", "--chat-template", file, *flags)
    assert found == expected(model.generate, "False 3 low")


def test_a_draft_changes_the_stats_and_not_the_reply(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "la", "di", "da", forever=True)
    for draft in ("lookup", path, "None"):
        result = invoke("run", path, "Hi", "-n", 60, "--stats", "--draft", draft)
        assert result.stdout == "ladida" * 20 + "\n"
        guessed = re.search(r"\([1-9]\d* drafted, [1-9]\d* accepted\)", result.stderr)
        assert bool(guessed) == (draft != "None")


def test_thoughts_go_to_stderr(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "<think>", "maybe", "</think>", "four")
    result = invoke("run", path, "Hi", "--think")
    assert (result.stdout, result.stderr) == ("four\n", "maybe\n\n")
    assert parsed("run", path, "Hi", "--think")["message"]["reasoning_content"] == "maybe"


def test_the_last_message_is_continued(path, model):
    begun = [*user("Hi"), {"role": "assistant", "content": "Hel"}]
    found = scores(path, "--messages", "-", "--continue-final-message", input=json.dumps(begun))
    assert found == expected(model.chat, begun, continue_final_message=True)


def test_a_reply_follows_a_pattern_choices_or_a_grammar(path):
    ask = ("run", path, "Hi", "-s", 0)
    assert re.fullmatch(r"[0-9]{3}\n", output(*ask, "--regex", "[0-9]{3}"))
    assert output(*ask, "--choice", "sí", "--choice", "no") in ("sí\n", "no\n")
    assert output(*ask, "--grammar", "-", input='\ufeffroot ::= "a" "b"\r\n') == "ab\n"


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_prompt_is_the_same_however_it_was_saved(path, model, tmp_path, form):
    data, file = SAVED_AS[form](TEXT + "\n"), tmp_path / "mon résumé.txt"
    file.write_bytes(data)
    clean = expected(model.chat, user(TEXT))
    assert scores(path, "-f", file) == clean
    assert scores(path, input=data) == clean
    assert scores(path, "-f", "-", input=data) == clean


@pytest.mark.parametrize("form", SAVED_AS)
def test_json_files_are_the_same_however_they_were_saved(tmp_path, form):
    def saved(name, value):
        text = json.dumps(value, indent=1, ensure_ascii=False)
        (tmp_path / name).write_bytes(SAVED_AS[form](text))
        return tmp_path / name

    path = mistral_file(tmp_path / "m.gguf")
    files = ("--messages", saved("a é.json", user(TEXT)), "--tools", saved("b.json", [WEATHER]))
    with nopal.load(path) as model:
        assert scores(path, *files) == expected(model.chat, user(TEXT), tools=[WEATHER])
    reply = output("run", path, "Hi", "-s", 0, "--json-schema", saved("c.json", SCHEMA))
    assert json.loads(reply) == {"city": "Zürich"}


def test_system_messages_pipe_and_prompt_come_in_that_order(path, model, tmp_path):
    earlier = [*user("a"), {"role": "assistant", "content": "b"}]
    (file := tmp_path / "m.json").write_text(json.dumps({"messages": earlier}))
    whole = [{"role": "system", "content": "S"}, *earlier, *user("text\n\nask")]
    found = scores(path, "ask", "--system", "S", "--messages", file, input="text\n")
    assert found == expected(model.chat, whole)


def test_control_tokens_need_raw_and_special(path, model):
    text = "a<|im_end|>"
    plain, special = scores(path, text, "--raw"), scores(path, text, "--raw", "--special")
    assert plain == expected(model.generate, text)
    assert special == expected(model.generate, text, special=True) != plain


@pytest.mark.parametrize("mode", [(), ("--raw",)])
def test_bos_can_be_overridden(path, mode):
    def length(*flags):
        return parsed("run", path, "Hi", "-n", 0, *mode, *flags)["stats"]["prompt_tokens"]

    off = ("--override-kv", "tokenizer.ggml.add_bos_token=false")
    assert length("--no-bos") == length(*off) == length() - 1
    assert length(*off, "--bos") == length()


def test_no_bos_is_refused_if_the_template_writes_one(path):
    template = "tokenizer.chat_template=str:{{ bos_token }}{{ messages[0].content }}"
    assert "writes BOS itself" in failure("run", path, "Hi", "--no-bos", "--override-kv", template)


def test_a_forced_call_is_a_line_of_json(path):
    arguments = ("--tools", "-", "--tool-choice", "weather", "-s", 0)
    call = json.loads(output("run", path, "Hi", *arguments, input=json.dumps([WEATHER])))
    assert call["name"] == "weather"
    assert call["arguments"]["city"] in ("Oslo", "Zürich")


def test_an_inline_schema_is_followed_and_unfinished_json_is_an_error(path):
    arguments = ("run", path, "Hi", "-s", 0, "--json-schema", json.dumps(SCHEMA))
    assert json.loads(output(*arguments)) == {"city": "Zürich"}
    result = invoke(*arguments, "-n", 2)
    assert result.exit_code == 1
    assert "before the JSON ended" in result.stderr


def test_logprobs_list_the_alternatives(path):
    (entry,) = parsed("run", path, "Hi", "-n", 1, "--temp", 0, "--logprobs", 3)["logprobs"]
    assert len(entry["top"]) == 3
    assert entry["top"][0] == {key: entry[key] for key in ("id", "token", "logprob")}


def test_a_full_context_is_reported(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "la", forever=True, context=64)
    assert re.search(r"needs 1\d\d tokens.* holds 64", failure("run", path, "x" * 100))
    result = invoke("run", path, "Hi", "--json")
    assert json.loads(result.stdout)["finish_reason"] == "length"
    assert "filled the context of 64" in result.stderr

    long = json.dumps([*user("x" * 100), {"role": "assistant", "content": "b"}])
    arguments = ("run", path, "Hi", "--messages", "-", "-n", 1)
    assert "holds 64" in failure(*arguments, input=long)
    result = invoke(*arguments, "--drop-old-turns", input=long)
    assert result.stdout == "la\n"
    assert "2 oldest messages were left out" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "input", "cause"),
    [
        ([], "\n", "prompt is empty"),
        (["--messages", "-"], '[{"role": "User", "content": "Hi"}]', "role must be one of"),
        ([], b"caf\xe9", "standard input is not UTF-8"),
        (["caf\udce9"], None, "prompt is not UTF-8"),
        (["-f", "absent.txt"], None, "cannot read absent.txt"),
        (["-f", "/dev/zero"], None, "larger than the limit"),
        (["Hi", "--special"], None, "--special needs --raw"),
        (["Hi", "--raw", "--system", "S"], None, "--system needs the chat template"),
        (["-f", "-", "--tools", "-"], None, "only one option"),
        (["Hi", "--top-p", "2"], None, "top_p must be from 0 to 1"),
        (["Hi", "--prefix-cache", "lots"], None, "'lots' is not a size"),
        (["Hi", "--chat-template", "absent"], None, "cannot read absent"),
        (["Hi", "--lora", "./absent"], None, "'./absent' is not a file"),
        (["Hi", "--regex", "a", "--choice", "b"], None, "only one of --regex, --choice"),
        (["Hi", "--template-option", "a"], None, "not KEY=VALUE"),
        (["Hi", "--continue-final-message"], None, "takes --messages, and no prompt"),
        (["Hi", "-t", "0"], None, "threads must be"),
        (["Hi", "--arch", "nope"], None, "no architecture is named 'nope'"),
        (["Hi", "--override-kv", "a"], None, "not KEY=VALUE"),
        (["Hi", "--override-kv", "a=int:x"], None, "not of the type int"),
        (["Hi", "--json-schema", "{oops"], None, "--json-schema is not valid JSON"),
        (["--messages", "-"], "[\n{,]", "line 2"),
        (["--messages", "-"], '["Hi"]', "list of objects"),
        (["--messages", "-"], '[{"role": "user", "role": "system"}]', "'role' has two"),
        pytest.param(["--messages", "-"], "[" * 100_000, "nested too deeply", id="deep"),
        (["Hi", "--messages", "-", "--drop-old-turns"], '[{"content": "a"}]', "role"),
    ],
)
def test_bad_input_names_its_cause(path, arguments, input, cause):
    assert cause in failure("run", path, *arguments, input=input)


@pytest.mark.real_weights
def test_smollm2_knows_the_capital_of_france():
    assert "Paris" in output("run", "smollm2", "What is the capital of France?", "--temp", 0)
