"""A request that fits by itself is served, whatever the cache or a failed request holds."""

import pytest

import nopal
from decoders import decoder, ids, options, outcome
from nopal.engine.layout import PAGE
from streams import begin


def limit(model, tokens):
    scheduler = model._engine.scheduler
    scheduler.pool.limit = model._engine.logits.layout.bytes_for(tokens, scheduler.planner.chunk)
    return scheduler.pool


@pytest.mark.parametrize("holder", ["cache", "session", "own session"])
@pytest.mark.parametrize("known, more", [(20, 9), (190, 100), (270, 20), (256, 34)])
def test_a_shared_page_takes_no_room_from_a_follow_up(model, alone, holder, known, more):
    limit(model, known + more + 12)
    first = model if holder == "cache" else model.session()
    first.generate(ids(known), max_tokens=1)
    prompt, second = ids(known) + ids(more, seed=2), first if holder == "own session" else model
    expected = outcome(alone.generate(prompt, **options()))
    assert outcome(second.generate(prompt, **options())) == expected


def test_a_follow_up_that_has_room_to_copy_its_page_is_not_computed_again(tmp_path, steps):
    model = nopal.load(decoder("plain").write(tmp_path / "m.gguf"), draft=None)
    limit(model, 5 * PAGE)
    model.generate(ids(190), max_tokens=1)
    steps.clear()
    model.generate(ids(190) + ids(100, seed=2), max_tokens=1)
    assert steps == [[(190, 100, 0)]]


def test_what_drafts_needed_is_given_up_for_the_next_page(model, alone, steps):
    limit(model, 2 * PAGE)
    given = options(max_tokens=60, temperature=0, logit_bias=dict.fromkeys((300, 301, 302), 30))
    reply = model.generate([300, 301, 302] * 10, **given)
    assert reply.stats.drafted_tokens > 0
    assert sum(position == 0 for step in steps for position, _, _ in step) == 1
    assert outcome(reply) == outcome(alone.generate([300, 301, 302] * 10, **given))


def test_an_error_that_is_kept_holds_no_pages(model, monkeypatch):
    pool = model._engine.scheduler.pool
    new, allowed = pool.new, [None, None]

    def scarce(size, purpose):
        if not allowed:
            raise nopal.OutOfMemoryError("the system refused")
        allowed.pop()
        return new(size, purpose)

    monkeypatch.setattr(pool, "new", scarce)
    with pytest.raises(nopal.OutOfMemoryError) as kept:
        model.generate(ids(200), **options())
    model._engine.scheduler.call(pool.clear)
    assert (pool.used, str(kept.value)) == (0, "the system refused")


@pytest.mark.parametrize("younger", [0, 1])
def test_a_follow_up_takes_the_pages_of_a_stream_and_both_finish(tmp_path, younger):
    path = decoder("plain").write(tmp_path / "m.gguf")
    model, alone = nopal.load(path), nopal.load(path, prefix_cache=0)
    limit(model, 5 * PAGE)
    model.generate(ids(190), max_tokens=1)
    asked = [(ids(60, seed=1), 150), (ids(190) + ids(100, seed=2), 12)][:: 1 - 2 * younger]
    streams = [model.generate(p, stream=True, **options(max_tokens=n)) for p, n in asked]
    begin(*streams)
    for stream, (prompt, count) in reversed([*zip(streams, asked, strict=True)]):
        list(stream)
        assert outcome(stream.reply) == outcome(alone.generate(prompt, **options(max_tokens=count)))
