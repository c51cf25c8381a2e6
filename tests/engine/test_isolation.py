"""The prefix cache tells nobody what another's prompt holds."""

import pytest

import nopal
from decoders import decoder, ids, options, outcome
from streams import begin

ONE = options(max_tokens=1)


def cached(model, prompt, **more):
    return model.generate(prompt, **ONE, **more).stats.cached_tokens


@pytest.mark.parametrize("start", [0, 130])
@pytest.mark.parametrize("holder", ["model", "session", "stream", "score"])
def test_a_partly_right_guess_reuses_as_much_as_a_wrong_one(path, start, holder):
    def after(right):
        with nopal.load(path, threads=1) as model:
            held = model.session()
            if holder == "score":
                model.score(secret, [[5, 6]])
            elif holder == "stream":
                next(held := model.generate(secret, stream=True, **options(max_tokens=200)))
            else:
                {"model": model, "session": held}[holder].generate(secret, **options())
            return cached(model, secret[: start + right] + [7] * (50 - right))

    secret = ids(start + 50)
    assert len({after(right) for right in (0, 1, 9, 42, 49)}) == 1


def test_a_guess_in_the_same_step_shares_only_whole_pages(model):
    prompts = [ids(160), [*ids(159), 7, 7], [*ids(140), 7, 7]]
    streams = [model.generate(prompt, stream=True, **ONE) for prompt in prompts]
    begin(*streams)
    assert [(list(s), s.reply.stats.cached_tokens)[1] for s in streams] == [0, 128, 128]


@pytest.mark.parametrize("length", [5, 120, 128, 150])
def test_a_follow_up_reuses_the_prompt_and_its_reply(model, alone, length):
    first = model.generate(ids(length), **options(max_tokens=20))
    prompt = ids(length) + first.tokens + ids(9, seed=1)
    second = model.generate(prompt, **options())
    assert second.stats.cached_tokens >= length + 19 - first.stats.drafted_tokens
    assert outcome(second) == outcome(alone.generate(prompt, **options()))


def test_an_earlier_prompt_opens_nothing_of_its_follow_up(path):
    def after(right):
        with nopal.load(path, threads=1) as model, model.session() as session:
            known = ids(10) + session.generate(ids(10), **options(max_tokens=5)).tokens
            session.generate(known + ids(20, seed=1), **ONE)
            return cached(model, known + ids(20, seed=1)[:right] + [7])

    assert len({after(right) for right in (0, 1, 19)}) == 1


def test_each_salt_has_a_cache_of_its_own(model):
    found = [cached(model, ids(200), cache_salt=salt) for salt in (None, "", "a", "b", "a", None)]
    assert found[:4] == [0] * 4 and min(found[4:]) >= 192
    model.score(ids(200, 1), [[5]], cache_salt="a")
    assert cached(model, [*ids(200, 1), 5]) == 0
    assert cached(model, [*ids(200, 1), 5], cache_salt="a") == 200


def test_a_session_shares_by_the_salt_of_its_call(model):
    session = model.session()
    assert cached(session, ids(200), cache_salt="a") == cached(model, ids(200)) == 0
    assert cached(model, [*ids(200), 5], cache_salt="a") >= 192


def test_without_cache_prompt_nothing_is_read_or_left(model):
    assert cached(model, ids(200), cache_prompt=False) == 0
    model.score(ids(200), [[5, 6]], cache_prompt=False)
    assert model._engine.scheduler.pool.used == 0
    assert cached(model, ids(200)) == cached(model, ids(200), cache_prompt=False) == 0


def test_a_draft_models_cache_is_kept_apart_too(tmp_path, steps):
    path = decoder("plain").write(tmp_path / "m.gguf")
    model, starts = nopal.load(path, draft=path), []
    for salt in "aab":
        steps.clear()
        model.generate(ids(200), cache_salt=salt, **options(max_tokens=4))
        starts.append(sum(position == 0 for step in steps for position, _, _ in step))
    assert starts == [2, 0, 2]


def test_bad_options_are_named(model):
    for bad in ({"cache_salt": 3}, {"cache_prompt": "no"}):
        with pytest.raises(nopal.InputError, match=next(iter(bad))):
            model.generate([5], **bad)
        with pytest.raises(nopal.InputError, match=next(iter(bad))):
            model.score([5], [[5]], **bad)
