"""Speculation changes no token and no log-probability."""

import pickle
import random
from types import SimpleNamespace

import pytest

import nopal
from decoders import SWITCH, decoder, ids, options, outcome
from nopal.engine.price import Price, StepCost
from nopal.runtime.drafts import Drafter

FEW = dict.fromkeys((300, 301, 302), 30)  # so that a random model repeats itself
CASES = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.9, "top_k": 3},
    "penalties": {"top_k": 3, "repeat_penalty": 1.05, "frequency_penalty": 0.02},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_a_reply_is_the_same(kind, path, alone, steps, case, drafter):
    given = options(
        max_tokens=90, logit_bias={2: -1e9, **(FEW if drafter == "lookup" else {})}, **CASES[case]
    )
    prompt = [300, 301, 302] * 20
    with nopal.load(path, draft=path if drafter == "model" else drafter) as model:
        reply = model.generate(prompt, **given)
    spans = [(at, at + count + drafts) for step in steps for at, count, drafts in step if drafts]
    assert outcome(reply) == outcome(alone.generate(prompt, **given))
    assert 0 < reply.stats.accepted_tokens <= reply.stats.drafted_tokens
    assert reply.stats.decode_steps == 89
    if kind == "long rope" and drafter == "lookup":
        assert not any(start < SWITCH < end for start, end in spans)


@pytest.fixture
def timed(monkeypatch, untimed_steps):
    """Gives a model these functions' results as the seconds of its guesses and its steps."""

    def timing(model, guess, step):
        def record(cost, rows, _):
            untimed_steps(cost, rows, guess() if cost is model._base.guess_cost else step(rows))

        monkeypatch.setattr(StepCost, "record", record)
        return model

    return timing


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_is_the_same_however_long_steps_take(path, alone, timed, seed):
    given, draw = options(max_tokens=90, top_k=3, logit_bias=FEW), random.Random(seed).uniform
    expected = outcome(alone.generate(ids(30), **given))
    with nopal.load(path, draft=path) as model:
        timed(model, lambda: 10 ** draw(-4, -1), lambda _: 10 ** draw(-4, -1))
        assert outcome(model.generate(ids(30), **given)) == expected


@pytest.mark.parametrize(
    "guesses, pays",
    [([0.001], True), ([5, 0.001], True), ([0.001] * 5 + [5, 0.001], True), ([0.04], False)],
    ids=["cheap", "a stall at first", "a stall later", "dear"],
)
def test_a_draft_model_is_used_while_its_usual_guess_pays(tmp_path, timed, guesses, pays):
    path, seconds = decoder("plain").write(tmp_path / "m.gguf"), iter(guesses)
    with nopal.load(path, draft=path) as model:
        timed(model, lambda: next(seconds, guesses[-1]), lambda rows: 0.02 + 0.001 * rows)
        stats = model.generate(ids(9), **options(max_tokens=100, temperature=5, top_k=40)).stats
    assert stats.accepted_tokens > 70 if pays else stats.drafted_tokens < 20


def test_a_stream_and_a_session_are_the_same(model, alone):
    given, session = options(max_tokens=40, logit_bias=FEW, temperature=0), alone.session()
    expected = list(session.generate(ids(9), stream=True, **given))
    with model.session() as drafting:
        stream = drafting.generate(ids(9), stream=True, **given)
        assert list(stream) == expected
        assert stream.reply.stats.accepted_tokens > 0
        assert drafting.tokens == session.tokens
        assert (drafting.eval([7]) == session.eval([7])).all()


def test_a_schema_is_followed_in_the_same_way(model, alone):
    schema = {"type": "array", "items": {"enum": ["my name"]}, "minItems": 9, "maxItems": 9}
    given = options(
        max_tokens=200, temperature=0, response_format={"type": "json_schema", "schema": schema}
    )
    reply = model.generate("Hi", **given)
    assert outcome(reply) == outcome(alone.generate("Hi", **given))
    assert reply.stats.drafted_tokens > 0


def test_lookup_copies_more_after_a_longer_match_and_less_in_a_fuller_step():
    def guess(tokens, rows=1):
        target = SimpleNamespace(tokens=tokens, state=None)
        return Drafter(None, None).guess(target, None, 99, Price(StepCost(), rows))

    text = list(range(100, 160))
    assert guess(text) == []
    short, long, crowded = (
        guess(text + text[:3]),
        guess(text + text[:20]),
        guess(text + text[:20], 16),
    )
    assert short == text[3 : 3 + len(short)] and long == text[20 : 20 + len(long)]
    assert 0 < len(short) < len(long) > len(crowded)


def test_a_draft_model_needs_the_same_vocabulary(tmp_path):
    path, other = decoder("plain").write(tmp_path / "a.gguf"), decoder("plain")
    other.metadata["tokenizer.ggml.tokens"][-1] = "zebra"
    with pytest.raises(nopal.InputError, match=r"different vocabularies \(token 511"):
        nopal.load(path, draft=other.write(tmp_path / "b.gguf"))
    with pytest.raises(nopal.InputError, match="draft must be"):
        nopal.load(path, draft=3)
    copy = pickle.loads(pickle.dumps(nopal.load(path, draft=path)))
    assert copy.generate(ids(9), **options(temperature=0)).stats.accepted_tokens > 0


def test_a_recurrent_draft_model_does_not_start_again_after_a_wrong_guess(tmp_path, steps):
    path = decoder("plain").write(tmp_path / "a.gguf")
    model = nopal.load(path, draft=decoder("recurrent experts").write(tmp_path / "b.gguf"))
    stats = model.generate(ids(100), **options(max_tokens=30)).stats
    assert stats.drafted_tokens > stats.accepted_tokens + 3
    assert sum(position == 0 for step in steps for position, _, _ in step) == 2
