"""Whatever else is in the batch or the cache, a reply equals its solo run."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nopal
from decoders import decoder, ids, options, outcome
from nopal.engine import planner
from nopal.engine.job import State
from nopal.engine.layout import PAGE, pages_for
from nopal.plugin import hookimpl, ops
from streams import begin

STEMS = [ids(260, seed) for seed in range(2)]
prompts = st.builds(
    lambda stem, shared, own: STEMS[stem][:shared] + own,
    st.integers(0, 1),
    st.sampled_from([0, 9, 63, 64, 65, 90, 99, 128, 200, 260]),
    st.lists(st.integers(300, 302), min_size=1, max_size=12),
)
actions = st.lists(
    st.tuples(
        st.sampled_from(["stream", "stream", "session", "read", "read", "cancel", "drop", "evict"]),
        prompts,
        st.integers(0, 39),
    ),
    min_size=4,
    max_size=14,
)


def check_pages(model, sessions):
    """Every page that exists is held by a sequence or kept, and each sequence has what it reads."""
    scheduler = model._engine.scheduler
    pool, sequences = scheduler.pool, {*scheduler.planner.users, *(s._sequence for s in sessions)}
    held = {page for sequence in sequences for page in sequence.pages}
    assert pool.used == sum(page.size for page in held | set(pool.kept)) <= pool.limit
    assert sum(page.size for page in pool.kept) <= pool.budget
    for sequence in sequences:
        assert sequence.cached <= len(sequence.tokens)
        for number, table in enumerate(sequence.tables):
            first = sequence.layout.first_page(number, sequence.cached)
            for block in range(first, pages_for(sequence.cached)):
                assert table[block] is not None


@settings(max_examples=25)
@given(actions, st.sampled_from([0, 0.5, 100]), st.sampled_from([1.3, 2, 100]))
def test_random_arrivals_cancellations_and_evictions(path, alone, actions, budget, limit):
    with nopal.load(path, threads=1) as model:
        scheduler, sessions, streams = model._engine.scheduler, [model.session()], []
        longest = model._engine.logits.layout.bytes_for(320, 256)
        scheduler.pool.budget, scheduler.pool.limit = budget * longest, limit * longest
        turn, faults = scheduler._turn, []

        def checked_turn():
            try:
                check_pages(model, sessions)
            except AssertionError as error:
                faults.append(error)
            return turn()

        scheduler._turn = checked_turn
        for action, prompt, number in actions:
            given = options(max_tokens=1 + number, seed=number, temperature=number % 2 * 0.7)
            if action == "stream":
                streams.append((model.generate(prompt, stream=True, **given), prompt, given))
                begin(streams[-1][0])
            elif action == "session":
                found = sessions[0].generate(prompt, **given)
                assert outcome(found) == outcome(alone.generate(prompt, **given))
            elif action == "evict":
                scheduler.call(partial(scheduler.pool.evict, number * 4096))
            elif streams and action == "read":
                next(streams[number % len(streams)][0], None)
            elif streams and action == "cancel":
                streams[number % len(streams)][0].cancel()
            elif streams:
                del streams[number % len(streams)]
        for stream, prompt, given in streams:
            list(stream)
            found, expected = stream.reply, alone.generate(prompt, **given)
            assert found.logprobs == expected.logprobs[: len(found.tokens)]
            assert found.finish_reason == "cancelled" or outcome(found) == outcome(expected)
        sessions[0].close()
        assert not faults and not scheduler.planner.jobs
        assert scheduler.pool.used == sum(page.size for page in scheduler.pool.kept)


def test_a_batch_shares_its_steps_and_evaluates_a_shared_prefix_once(model, alone, steps):
    prompts = [ids(150) + ids(5 + i, seed=i + 1) for i in range(6)]
    replies = model.generate_batch(prompts, **options())
    assert max(map(len, steps)) == 6
    assert [reply.stats.cached_tokens for reply in replies] == [0] + [128] * 5
    assert sum(n for step in steps for at, n, _ in step if at < 128) <= len(prompts[0])
    assert list(map(outcome, replies)) == [outcome(alone.generate(p, **options())) for p in prompts]


def test_a_later_call_finds_a_prefix_within_the_budget(kind, path, alone):
    prompt = ids(200)
    for budget, least, most in ((None, 192, 199), (0, 0, 0)):
        with nopal.load(path, prefix_cache=budget) as model:
            model.generate(prompt, **options())
            again = model.generate(prompt, **options())
        assert least <= again.stats.cached_tokens <= most
        assert outcome(again) == outcome(alone.generate(prompt, **options()))


def test_a_third_prompt_starts_where_two_parted(model):
    for seed in (1, 2, 3):
        reply = model.generate(ids(130) + ids(50, seed), max_tokens=1)
    assert reply.stats.cached_tokens == 128


def test_threads_share_steps_and_each_processor_runs_on_its_own_thread(model, alone, steps):
    together = threading.Barrier(6)

    def call(seed):
        threads = set()

        def processor(_, logits):
            threads.add(threading.get_ident())
            return logits

        given = options(seed=seed, max_tokens=200, logits_processor=[processor][: seed % 2])
        together.wait()
        reply = model.generate(ids(20, seed), **given)
        assert threads == ({threading.get_ident()} if seed % 2 else set())
        return reply

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(call, range(6)))
    assert max(map(len, steps)) > 1
    for seed, reply in enumerate(replies):
        expected = alone.generate(ids(20, seed), **options(seed=seed, max_tokens=200))
        assert outcome(reply) == outcome(expected)


def test_a_long_prompt_stalls_no_stream_and_an_unread_stream_is_paused(model, steps):
    stream = model.generate(ids(5), stream=True, **options(max_tokens=190, top_k=0, temperature=5))
    long = model.generate(ids(900, seed=1), stream=True, **options(max_tokens=1))
    begin(stream, long)
    list(long)
    beside = [step[1][1] for step in steps if len(step) == 2 and step[0][1] == 1]
    assert len(beside) >= 10 and max(beside) <= planner.SHARED_CHUNK
    model.generate(ids(5, seed=2), **options(max_tokens=300))
    assert stream._request.state is State.PAUSED
    assert (stream.reply.tokens, stream.reply.finish_reason) == ([], None)
    assert sum(len(piece.tokens) for piece in stream) > 32


def test_requests_wait_for_memory_and_one_that_never_fits_is_told_its_size(model, alone, steps):
    pool, layout = model._engine.scheduler.pool, model._engine.logits.layout
    pool.limit = layout.bytes_for(250, planner.CHUNK)
    prompts = [ids(180, seed) for seed in range(4)]
    replies = model.generate_batch(prompts, **options(max_tokens=60))
    assert max(map(len, steps)) == 1
    expected = [alone.generate(prompt, **options(max_tokens=60)) for prompt in prompts]
    assert list(map(outcome, replies)) == list(map(outcome, expected))
    with pytest.raises(nopal.OutOfMemoryError, match=r"to 900 tokens needs 0\.\d MiB"):
        model.generate(ids(900))
    assert outcome(model.generate(prompts[0], **options(max_tokens=60))) == outcome(expected[0])


def test_a_reply_that_outgrows_memory_is_refused(tmp_path):
    with nopal.load(decoder("plain").write(tmp_path / "m.gguf")) as model:
        model._engine.scheduler.pool.limit = model._engine.logits.layout.bytes_for(128)
        with pytest.raises(nopal.OutOfMemoryError, match="to 129 tokens needs"):
            model.generate(ids(100), **options(max_tokens=99))


def test_a_window_frees_the_pages_behind_it(tmp_path):
    with nopal.load(decoder("long rope").write(tmp_path / "m.gguf"), prefix_cache=0) as model:
        session, page = model.session(), model._engine.logits.layout.page_bytes[0]
        session.generate(ids(900), **options())
        gc.collect()
        assert model._engine.scheduler.pool.used <= 4 * page


def test_one_requests_nan_or_exception_ends_only_that_request(tmp_path):
    def fussy(x):
        if (x == 7).any():
            raise ValueError("a seven")
        return x

    class Plugin:
        @hookimpl(wrapper=True)
        def embed(self):
            return ops.custom(fussy, (yield))

    tiny = decoder("plain")
    tiny.tensors["token_embd.weight"][[10, 11]] = [[np.nan], [7]]
    path, good = tiny.write(tmp_path / "m.gguf"), ids(30)
    expected = outcome(nopal.load(path).generate(good, **options()))
    for bad, error in ((10, nopal.ModelError), (11, nopal.PluginError)):
        with nopal.load(path, plugins=[Plugin()]) as model:
            # The bad token is in a chunk that no row is wanted of, after the shared prefix.
            spoilt = model.generate([*good[:20], bad, *ids(400, 1)], stream=True)
            streams = [spoilt, model.generate(good, stream=True, **options())]
            begin(*streams)
            list(streams[1])
            assert outcome(streams[1].reply) == expected
            with pytest.raises(error):
                list(spoilt)
            assert outcome(model.generate(good, **options())) == expected


def test_a_bad_item_of_a_batch_is_named_before_any_work(model, steps):
    with pytest.raises(nopal.InputError, match=r"prompts\[1\]: .*token id"):
        model.generate_batch([[5], [9999]])
    with pytest.raises(nopal.ContextError, match=r"prompts\[2\] needs"):
        model.generate_batch([[5], [5], [5] * 2000])
    with pytest.raises(nopal.InputError, match="prompts must be a list"):
        model.generate_batch("Hello")
    assert (model.generate_batch([]), steps) == ([], [])


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_texts_to_embed_share_steps_and_equal_their_solo_runs(model, alone, steps, pooling):
    texts = [ids(count, seed=count) for count in (3, 300, 17, 1, 90)]
    together = model.embed(texts, pooling=pooling)
    assert max(map(len, steps)) > 1
    np.testing.assert_array_equal(together, [alone.embed([t], pooling=pooling)[0] for t in texts])


def test_a_repeated_request_leaves_nothing_more_behind(model):
    used = []
    for _ in range(6):
        model.generate(ids(70), **options())
        used.append(model._engine.scheduler.pool.used)
    assert used[2:] == [used[1]] * 4


def test_a_waiting_request_gives_up_a_borrowed_prefix_for_a_running_one(tmp_path):
    path = decoder("plain").write(tmp_path / "m.gguf")
    model, alone = nopal.load(path), nopal.load(path, prefix_cache=0)
    scheduler = model._engine.scheduler
    scheduler.pool.limit = model._engine.logits.layout.bytes_for(5 * PAGE)
    model.generate(ids(190), max_tokens=1)
    running = model.generate(ids(60, seed=1), stream=True, **options(max_tokens=150))
    next(running)
    waiting = model.generate(ids(190) + ids(100, seed=2), stream=True, **options())
    begin(waiting)
    jobs = scheduler.planner.jobs
    scheduler.call(lambda: jobs.update({running._request: jobs.pop(running._request)}))
    list(running), list(waiting)  # the running one is now the younger
    expected = alone.generate(ids(60, seed=1), **options(max_tokens=150))
    assert (outcome(running.reply), waiting.reply.finish_reason) == (outcome(expected), "length")


def test_a_cancelled_request_stays_cancelled_when_its_event_is_cleared(model):
    cancel = threading.Event()
    stream = model.generate(ids(5), stream=True, cancel=cancel, **options(max_tokens=500))
    next(stream)
    cancel.set()
    model.generate(ids(5), max_tokens=1)
    cancel.clear()
    list(stream)
    assert stream.reply.finish_reason == "cancelled"
