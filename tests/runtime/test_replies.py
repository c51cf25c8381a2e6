import subprocess
import sys

import numpy as np
import pytest

import nopal
from nopal.testing import tiny_model
from scripted import chatml_file, endless, saying, spell, user


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf", pieces=["ND", "EN", "?\n"])
    with nopal.load(path, threads=1) as model:
        yield model


def both_ways(model, *parts, **options):
    """The reply, once checked against its streamed form."""
    reply = model.chat(user("Hi"), **saying(model, *parts), **options)
    stream = model.chat(user("Hi"), stream=True, **saying(model, *parts), **options)
    pieces = list(stream)
    assert "".join(piece.text for piece in pieces) == stream.reply.text == reply.text
    assert [token for piece in pieces for token in piece.tokens] == reply.tokens
    assert stream.reply.finish_reason == reply.finish_reason
    return reply


@pytest.mark.parametrize(
    ("architecture", "end"),
    [("phi3", "<|end|>"), ("phi3", "</s>"), ("llama", "<|eot_id|>"), ("llama", "<|eom_id|>")],
)
def test_any_end_token_ends_a_reply_whichever_the_file_names(tmp_path, architecture, end):
    controls = ["<|end|>", "<|eot_id|>", "<|eom_id|>"]
    metadata = {"tokenizer.chat_template": "{{ messages[0].content }}"}
    path = tiny_model(architecture, control_tokens=controls, metadata=metadata).write(
        tmp_path / "m"
    )
    with nopal.load(path, threads=1) as model:
        reply = both_ways(model, "▁Hi", end, "more")
        assert (model.architecture, reply.text, reply.finish_reason) == (architecture, "Hi", "stop")


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ([b"\xf0\x9f\xa6\x99\x0a"], "\N{LLAMA}\n"),
        ([b"\xf0\x9f\xa6"], "\ufffd"),
        (["▁Hello", b"\n\xf0\xff", "▁world"], "Hello\n\ufffd\ufffd world"),
    ],
)
def test_byte_tokens_become_valid_text(model, parts, text):
    assert both_ways(model, *parts).text == text


@pytest.mark.parametrize(
    ("parts", "stop", "text", "count"),
    [
        (["a", "E", "ND", "b"], "END", "a", 3),
        (["?\n", "b"], ["\n"], "?", 1),
        (["a", "EN"], ["END"], "aEN", 2),
        (["a", "é".encode(), "b"], "é", "a", 3),
    ],
)
def test_stop_strings_span_and_split_pieces(model, parts, stop, text, count):
    reply = both_ways(model, *parts, stop=stop)
    assert (reply.text, reply.finish_reason, len(reply.tokens)) == (text, "stop", count)


@pytest.mark.parametrize(("limit", "text"), [(0, ""), (2, "aE")])
def test_max_tokens_releases_held_text(model, limit, text):
    reply = both_ways(model, "a", "E", "ND", stop="END", max_tokens=limit)
    assert (reply.text, reply.finish_reason) == (text, "length")


def test_a_continuation_keeps_its_leading_space(model):
    assert model.generate("Hello", **saying(model, "▁world")).text == " world"


def test_raw_text_makes_control_tokens_only_on_request(model):
    marker = model.tokenizer.token_id("<|im_end|>")
    with model.session() as session:
        session.generate("<|im_end|>", max_tokens=0)
        assert marker not in session.tokens
        session.generate("<|im_end|>", max_tokens=0, special=True, bos=False)
        assert session.tokens == [marker]


def test_greedy_tokens_and_logprobs_follow_the_logits(model):
    prompt = model.tokenizer.encode("Hello")
    reply = model.generate(prompt, temperature=0, max_tokens=8, logprobs=2)
    rows = model.session().eval(prompt + reply.tokens[:-1], all_logits=True)[len(prompt) - 1 :]
    assert reply.tokens == rows.argmax(1).tolist()
    expected = rows.max(1) - np.logaddexp.reduce(rows, axis=1)
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-4)
    assert all(each.top[0] == (each.token, each.logprob) for each in reply.logprobs)
    assert (reply.stats.prompt_tokens, reply.stats.generated_tokens) == (len(prompt), 8)
    assert reply.stats.decode_rate == 7 / reply.stats.decode_seconds


def test_a_prompt_over_the_context_is_an_error_with_both_numbers(model):
    with pytest.raises(nopal.ContextError, match=r"300 .* 256") as caught:
        model.generate([9] * 300)
    assert (caught.value.needed, caught.value.context) == (300, 256)
    messages = user("x" * 300)
    with pytest.raises(nopal.ContextError, match=f"{len(model.chat_tokens(messages))} .* 256"):
        model.chat(messages, stream=True, drop_old_turns=True)
    with pytest.raises(nopal.ContextError, match=r"257 .* 256"):
        model.generate([9] * 256)


def test_a_reply_that_fills_the_context_ends_with_length(model):
    reply = model.generate([9] * 250, logit_bias=endless(model), max_tokens=1000)
    assert (len(reply.tokens), reply.finish_reason) == (6, "length")


def test_dropping_old_turns_is_opt_in_reported_and_keeps_the_cache_useful(model):
    messages, session, stats = [{"role": "system", "content": "Hello"}], model.session(), []
    for turn in range(40):
        messages += user(f"{turn}")
        reply = session.chat(messages, drop_old_turns=True, max_tokens=9, **saying(model, "▁Hi"))
        kept = [messages[0], *messages[1 + reply.stats.dropped_messages :]]
        assert kept[1]["role"] == "user"
        assert reply.stats.prompt_tokens == pytest.approx(
            len(model.chat_tokens(kept)), abs=len(kept)
        )
        assert model.tokenizer.decode(session.tokens).split()[:4] == [
            *("system", "Hello", "user", kept[1]["content"])
        ]
        assert reply.stats.prompt_tokens + 9 <= model.context
        stats.append(reply.stats)
        messages.append(reply.message)
    full = [each for each in stats if each.dropped_messages]
    assert len(full) > 15
    assert sum(each.cached_tokens > 100 for each in full) > len(full) / 2
    with pytest.raises(nopal.ContextError):
        session.chat(messages + user("Hi"))


def test_processes_differ_without_a_seed_and_agree_with_seed_zero(model):
    bias = endless(model)
    code = (
        "import nopal, sys\nmodel = nopal.load(sys.argv[1], threads=1)\nfor seed in None, 0:\n"
        f" print(model.generate('Hi', seed=seed, max_tokens=24, logit_bias={bias}).tokens)"
    )
    command = [sys.executable, "-c", code, model.path]
    first, second = (subprocess.check_output(command).splitlines() for _ in range(2))
    assert first[0] != second[0]
    assert first[1] == second[1]


@pytest.mark.parametrize("prompt", [[], [512], [-1], [1.0], [True], [[1]], b"Hi", None, 7])
def test_a_bad_prompt_is_refused(model, prompt):
    with pytest.raises(nopal.InputError, match="prompt"):
        model.generate(prompt)


def test_an_interrupt_passes_through_and_keeps_the_reply_so_far(model):
    script, calls = saying(model, "a", "b", "c")["logits_processor"], []

    def interrupt(ids, logits):
        calls.append(ids)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return script(ids, logits)

    stream = model.chat(user("Hi"), stream=True, logits_processor=interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert (stream.reply.text, stream.reply.finish_reason) == ("ab", "cancelled")
    assert stream.reply.tokens == spell(model, "a", "b")
