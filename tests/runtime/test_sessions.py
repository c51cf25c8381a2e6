import asyncio
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nopal
from scripted import chatml_file, endless, saying, user


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf")
    with nopal.load(path, threads=1, prefix_cache=0) as model:
        yield model


def run(runner, prompt):
    reply = runner.generate(prompt, max_tokens=4, seed=3, logprobs=2)
    return (reply.tokens, reply.logprobs), reply.stats.cached_tokens


def test_each_reuse_of_a_session_equals_a_fresh_one(model):
    whole, session = list(range(300, 340)), model.session()
    changed = [*whole[:20], 7, *whole[21:]]
    for prompt, cached in [(whole, 0), (whole, 39), (whole[:30], 29), (changed, 20)]:
        result, reused = run(session, prompt)
        assert result == run(model, prompt)[0]
        assert cached <= reused <= cached + (cached == len(prompt) - 1)
    with pytest.raises(ZeroDivisionError):
        session.generate([*whole, 8], logits_processor=lambda *_: 1 / 0)
    assert run(session, whole)[0] == run(model, whole)[0]


def test_a_session_reuses_its_page_among_many_that_start_alike(model):
    first, *others = sessions = [model.session() for _ in range(80)]
    first.eval(range(300, 340))
    for token, other in enumerate(others):
        other.eval([300, token, 5, 6])
    assert run(first, list(range(300, 330)))[1] == 29
    for session in sessions:
        session.close()


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["generate", "abandon", "eval", "reset"]),
            st.integers(0, 40),
            st.lists(st.integers(300, 302), min_size=1, max_size=6),
        ),
        max_size=8,
    )
)
def test_no_history_changes_a_result(model, steps):
    with model.session() as session:
        for action, kept, new in steps:
            before = session.tokens
            prompt = before[:kept] + new
            if action == "generate":
                result, reused = run(session, prompt)
                assert result == run(model, prompt)[0]
                assert reused >= len(before[:kept])
            elif action == "abandon":
                next(session.generate(prompt, stream=True, seed=0), None)
            elif action == "eval":
                np.testing.assert_array_equal(session.eval(new), model.session().eval(before + new))
            else:
                session.reset()
                assert session.tokens == []


@pytest.mark.parametrize("trim", [str, str.strip])
def test_a_reply_that_would_tokenize_differently_is_still_reused(model, trim):
    messages, session = user("Hi"), model.session()
    first = session.chat(messages, **saying(model, b"Hello world\n"))
    assert first.tokens != model.tokenizer.encode(first.text, bos=False)
    held = session.tokens
    messages += [{"role": "assistant", "content": trim(first.text)}, *user("my name")]
    second = session.chat(messages, max_tokens=1)
    assert second.stats.cached_tokens == len(held) == first.stats.prompt_tokens + len(first.tokens)


def test_a_cancel_from_another_thread_keeps_the_text_and_the_session(model):
    session, cancel = model.session(), threading.Event()
    stream = session.chat(user("Hi"), stream=True, cancel=cancel, **saying(model, "a", "b"))
    assert next(stream).text == "a"
    assert stream.reply.finish_reason is None
    thread = threading.Thread(target=cancel.set)
    thread.start()
    thread.join()
    assert list(stream) == []
    assert (stream.reply.text, stream.reply.finish_reason) == ("a", "cancelled")
    with pytest.raises(nopal.CancelledError):
        session.eval([9], cancel=cancel)
    with pytest.raises(nopal.CancelledError):
        model.embed("Hi", cancel=cancel)
    assert run(session, [9, 9])[0] == run(model, [9, 9])[0]


def test_closing_a_stream_leaves_a_shared_event_alone(model):
    cancel = threading.Event()
    with model.generate("Hi", stream=True, cancel=cancel, **saying(model, "a", "b")) as stream:
        next(stream)
    assert (stream.reply.finish_reason, cancel.is_set()) == ("cancelled", False)


def test_the_newest_call_takes_the_session(model):
    session = model.session()
    older = session.generate("Hi", stream=True, **saying(model, "a", "b"))
    next(older)
    assert run(session, [9, 9])[0] == run(model, [9, 9])[0]
    with pytest.raises(nopal.NopalError, match="later call"):
        next(older)


def test_a_closed_session_says_so(model):
    with model.session() as session:
        stream = session.generate("Hi", stream=True)
    for call in (lambda: next(stream), lambda: session.eval([1]), session.reset):
        with pytest.raises(nopal.NopalError, match="session is closed"):
            call()


def test_async_streaming_equals_the_plain_call_and_lets_the_loop_run(model):
    options = {"seed": 1, "max_tokens": 12, "logit_bias": endless(model)}

    async def main():
        loop = asyncio.get_running_loop()

        def needs_the_loop(_, logits):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)
            return logits

        stream = model.chat(user("Hi"), stream=True, logits_processor=needs_the_loop, **options)
        return "".join([piece.text async for piece in stream])

    assert asyncio.run(main()) == model.chat(user("Hi"), **options).text


def test_leaving_an_async_stream_cancels_it(model):
    gate, workers = threading.Semaphore(1), []

    def gated(_, logits):
        workers.append(threading.current_thread())
        assert gate.acquire(timeout=30)
        logits[model.tokenizer.token_id("a")] = 1000
        return logits

    stream = model.generate("Hi", stream=True, logits_processor=gated)

    async def main():
        async for _ in stream:
            break

    asyncio.run(main())
    gate.release(1000)
    workers[0].join()
    assert stream.reply.finish_reason == "cancelled"
    assert len(stream.reply.tokens) <= 2


def test_an_error_reaches_an_async_reader(model):
    async def main():
        return [p async for p in model.generate("Hi", stream=True, logits_processor=lambda *_: 0)]

    with pytest.raises(nopal.InputError, match="logits_processor"):
        asyncio.run(main())
