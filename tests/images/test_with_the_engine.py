"""Images with the cache, batches, speculation, sessions and other streams."""

import pickle

import pytest

import nopal
from decoders import outcome
from nopal.engine import scheduler
from nopal.engine.towers import Towers
from nopal.runtime import vision
from seeing import asking, picture

OPTIONS = {"max_tokens": 12, "temperature": 0, "logprobs": 2, "logit_bias": {1: -1e9}}
CAT, DOG = picture(200, 150), picture(200, 150, 1)


@pytest.fixture(params=["gemma4 both ways", "qwen3_5", "mistral3"])
def path(request, converted):
    return converted(request.param)


@pytest.fixture
def alone(path):
    model = nopal.load(path, threads=1, draft=None, prefix_cache=0)
    return lambda messages: outcome(model.chat(messages, **OPTIONS))


@pytest.fixture
def runs(monkeypatch):
    """Fills with the patches of each run of a tower."""
    begun, begin = [], Towers._begin
    monkeypatch.setattr(Towers, "_begin", lambda *given: begun.append(given[1]) or begin(*given))
    return begun


def followed(messages):
    return [
        *messages,
        {"role": "assistant", "content": "a cat"},
        {"role": "user", "content": "so?"},
    ]


def test_the_cache_compares_pixels(path, alone, runs):
    nearly = CAT.copy()
    nearly.paste("white", (90, 70, 110, 90))
    asked = [asking(CAT), followed(asking(CAT.copy())), asking(CAT, text="and?"), asking(nearly)]
    expected = [alone(messages) for messages in asked]
    runs.clear()
    model = nopal.load(path, threads=2)
    replies = [model.chat(messages, **OPTIONS) for messages in asked]
    assert [*map(outcome, replies)] == expected
    assert len(runs) == 2
    assert replies[3].stats.cached_tokens == 0
    model.chat(asking(CAT), cache_salt="another", **OPTIONS)
    assert len(runs) == 3


def test_a_follow_up_reuses_the_pages_of_an_image(converted):
    model = nopal.load(converted("gemma4"))
    first = model.chat(asking(CAT), **OPTIONS).stats
    assert (
        model.chat(followed(asking(CAT)), **OPTIONS).stats.cached_tokens
        >= first.prompt_tokens
        > 256
    )


def test_a_batch_and_speculation_keep_the_bits(path, alone):
    asked = [asking(CAT), asking(text="hi"), asking(DOG, CAT), asking(CAT), asking(DOG)]
    replies = nopal.load(path, threads=3, draft=path, draft_tokens=3).chat_batch(asked, **OPTIONS)
    assert [*map(outcome, replies)] == [*map(alone, asked)]
    assert all(reply.stats.drafted_tokens for reply in replies)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_saved_session_holds_its_images(path, runs, tmp_path, kv_type):
    session = nopal.load(path).session()
    session.chat(asking(CAT, DOG), **OPTIONS)
    session.save(tmp_path / "saved")
    model = pickle.loads(pickle.dumps(nopal.load(path, kv_type=kv_type)))
    twin = model.session()
    twin.chat(asking(CAT, DOG), cache_prompt=False, **OPTIONS | {"logit_bias": {1: -1e9}})
    twin._scheduler.call(lambda: twin._sequence.become(session.tokens, 0, twin._sequence.spans))
    expected = twin.eval([5])
    runs.clear()
    loaded = model.load_session(tmp_path / "saved")
    assert loaded.tokens == session.tokens
    assert (loaded.eval([5]) == expected).all()
    assert len(runs) == (0 if kv_type == "f16" else 2)  # another type of cache is computed again
    assert loaded.chat(asking(DOG, CAT), **OPTIONS).stats.cached_tokens < 9


def test_a_stream_goes_on_while_a_tower_runs(converted, alone, path, monkeypatch):
    expected, events, advance = alone(asking(CAT)), [], Towers.advance
    monkeypatch.setattr(
        Towers, "advance", lambda *given: events.append("tower") or advance(*given[:3], 0)
    )
    run = scheduler.Scheduler._run
    monkeypatch.setattr(
        scheduler.Scheduler, "_run", lambda *given: events.append("step") or run(*given)
    )
    replies = nopal.load(path).chat_batch([asking(text="hi"), asking(CAT)], **OPTIONS)
    assert outcome(replies[1]) == expected
    assert events[:12] == ["step", "tower"] * 6


def test_a_long_op_is_cut_into_slices_and_no_bit_changes(converted, monkeypatch):
    model = nopal.load(converted("gemma4"), threads=1, prefix_cache=0)
    expected, slices, advance = outcome(model.chat(asking(CAT), **OPTIONS)), [], Towers.advance
    monkeypatch.setattr(
        Towers, "advance", lambda *given: slices.append(1) or advance(*given[:3], 0)
    )
    assert outcome(model.chat(asking(CAT), **OPTIONS)) == expected
    assert len(slices) > len(model._sight.loaded.engine.logits.stages) + 4


def test_text_cannot_pass_for_an_image(converted):
    model = nopal.load(converted("mistral3"))
    count = model.chat_tokens(asking(CAT)).count(340)
    assert model.chat_tokens(asking(CAT, text="[IMG] [IMG]")).count(340) == count > 0
    with pytest.raises(nopal.InputError, match="surrogate"):
        model.chat_tokens(asking(CAT, text="\ud8040\ud804"))


def test_a_template_that_knows_no_images_still_gets_them(converted):
    plain = "{% for m in messages %}{{ m.role + ': ' + m.content }}<|turn|>{% endfor %}assistant:"
    model = nopal.load(converted("qwen3_5"), chat_template=plain)
    assert model.chat_tokens(asking(CAT)) == nopal.load(converted("qwen3_5")).chat_tokens(
        asking(CAT)
    )
    forgetful = nopal.load(converted("qwen3_5"), chat_template="{{ messages[-1].content }}")
    with pytest.raises(nopal.InputError, match="leaves out a message that has an image"):
        forgetful.chat(followed(asking(CAT)))


def test_a_request_has_limits(converted, monkeypatch):
    model, many = nopal.load(converted("qwen3_5")), [picture(64, 64, seed) for seed in range(257)]
    with pytest.raises(nopal.InputError, match=r"content\[256\] is one image too many"):
        model.chat(asking(*many))
    with pytest.raises(nopal.ContextError):
        model.chat(asking(*many[:200]))
    monkeypatch.setattr(vision, "MAX_TOTAL_PIXELS", 9000)
    with pytest.raises(nopal.InputError, match=r"up to messages\[0\].content\[2\] have over 9,000"):
        model.chat(asking(*many[:3]))
