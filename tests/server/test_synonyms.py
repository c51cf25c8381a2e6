"""Fields from the clients of llama.cpp, vLLM and Ollama."""

import json
import re

import pytest

from nopal.server.failures import Failure
from nopal.server.requests import Chat
from nopal.server.settings import Settings
from scripted import saying, user

BASE = {"seed": 3, "max_tokens": 24}
SCHEMA = {"enum": ["yes", "no"]}
AS_SCHEMA = {"response_format": {"type": "json_schema", "schema": SCHEMA}}


def text(call, **fields):
    return call("chat/completions", messages=user("Hi"), **fields)["choices"][0]["message"][
        "content"
    ]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_k": -1, "temperature": 9}, {"top_k": 0, "temperature": 9}),
        ({"repetition_penalty": 9}, {"repeat_penalty": 9, "repeat_last_n": 1024}),
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repeat_penalty": 9, "repeat_last_n": 1024}),
        ({"n_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"options": {"num_predict": 3, "num_ctx": 512}, "max_tokens": None}, {"max_tokens": 3}),
        ({"logit_bias": [[40, 50], [41, False]]}, {"logit_bias": {40: 50}}),
        ({"json_schema": SCHEMA}, AS_SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, AS_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, AS_SCHEMA),
        ({"format": SCHEMA}, AS_SCHEMA),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_field_means_what_it_does_at_home(model, call, fields, options):
    expected = model.chat(user("Hi"), **BASE | options).text
    assert text(call, **BASE | fields) == expected != model.chat(user("Hi"), **BASE).text


def test_fields_that_change_nothing_are_accepted(model, call):
    fields = {
        **{"cache_prompt": True, "id_slot": -1, "n_keep": 0, "typical_p": 1.0, "tfs_z": 1},
        **{"mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0.0, "dry_base": 1.75},
        **{"xtc_probability": 0, "top_n_sigma": -1, "n_probs": 0, "grammar": "", "stop": [""]},
        **{"best_of": 1, "use_beam_search": False, "min_tokens": 0, "stop_token_ids": []},
        **{"skip_special_tokens": True, "add_generation_prompt": True, "ignore_eos": False},
        **{"keep_alive": "5m", "options": {"num_thread": 4, "num_gpu": 0}, "format": ""},
        **{
            "user": "ann",
            "metadata": {"a": "b"},
            "store": True,
            "verbosity": "low",
            "unheard_of": None,
        },
    }
    assert text(call, **BASE, **fields) == model.chat(user("Hi"), **BASE).text


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_tokens_is_no_limit(model, call, steer, name):
    steer(lambda: saying(model, "x" * 40))
    assert call("completions", prompt="Hi", **{name: -1})["choices"][0]["text"] == "x" * 40


def test_ignore_eos_runs_to_the_limit(model, call):
    eager = {model.tokenizer.token_id(end): 100 for end in ("</s>", "<|im_end|>")}
    for ignore, tokens in [(False, 0), (True, 16)]:
        got = call("completions", prompt="Hi", logit_bias=eager, ignore_eos=ignore)
        assert got["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize(
    ("fields", "think", "variables"),
    [
        ({"reasoning_effort": "low"}, True, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "high", "summary": "auto"}}, True, {"reasoning_effort": "high"}),
        ({"think": "high"}, True, {"reasoning_effort": "high"}),
        ({"reasoning_effort": "none"}, False, None),
        ({"enable_thinking": False}, False, None),
        ({"reasoning": {"enabled": False}}, False, None),
        (
            {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"},
            None,
            {"enable_thinking": False, "reasoning_effort": "low"},
        ),
    ],
)
def test_the_ways_to_ask_for_thinking(model, fields, think, variables):
    options = Chat.of({"messages": [], **fields}).options(model, Settings())
    assert (options.get("think"), options.get("template_options")) == (think, variables)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"typical_p": 0.9}, "typical_p is not supported, except as 1"),
        ({"options": {"mirostat": 2}}, "mirostat is not supported"),
        ({"options": {"temprature": 1}}, "temprature is not supported"),
        ({"options": {"num_ctx": 4096}}, "context holds 1024"),
        ({"options": []}, "options must be an object"),
        ({"options": {"seed": 1}, "seed": 2}, "seed and options.seed differ"),
        ({"guided_regex": "a", "format": "json"}, "response_format and guided_regex differ"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag"),
        ({"best_of": 3}, "best_of"),
        ({"logit_bias": [["word", 1]]}, "pairs"),
        ({"stop_token_ids": [40]}, "except for control tokens"),
        ({"add_generation_prompt": False}, "without continue_final_message"),
        ({"reasoning_effort": "lots"}, "must be one of"),
        ({"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        ({"cache_salt": ""}, "cache_salt: "),
    ],
)
def test_a_field_that_would_be_ignored_wrongly_is_refused(call, fields, cause):
    with pytest.raises(Failure, match=re.escape(cause)) as caught:
        text(call, max_tokens=1, **fields)
    assert caught.value.status == 400


def test_a_body_may_be_nested_only_so_deep(call):
    deep = json.loads('{"a":' * 600 + "1" + "}" * 600)
    with pytest.raises(Failure, match="nested more than 200"):
        call("responses", input="Hi", metadata=deep)
