"""Sharing models between threads, and stopping them."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nopal
from children import DEADLINE, linux_only, python
from nopal.engine import step
from nopal.plugin import hookimpl, ops

GREEDY = {"max_tokens": 24, "temperature": 0}
ENDLESS = [5] * 1_000_000  # this prefill would outlast the deadline many times over


class Watched(threading.Event):
    """A cancel event that tells when the call is well under way."""

    def __init__(self):
        super().__init__()
        self.looks, self.busy = 0, threading.Event()

    def is_set(self):
        self.looks += 1
        if self.looks > 3:
            self.busy.set()
        return super().is_set()


def test_many_threads_on_several_models_equal_their_solo_runs(path, model):
    prompts = [[1, *range(10 + i, 20 + 9 * i)] for i in range(12)]
    solo = [model.generate(prompt, **GREEDY).tokens for prompt in prompts]
    assert len(set(map(tuple, solo))) > 6
    with nopal.load(path, threads=1) as other, ThreadPoolExecutor(12) as pool:
        calls = [pool.submit(m.generate, p, **GREEDY) for p in prompts for m in (model, other)]
        found = [call.result(DEADLINE).tokens for call in calls]
    assert found[::2] == found[1::2] == solo


def test_interleaved_and_abandoned_streams_do_not_meet(model):
    abandoned = model.generate("the", stream=True, **GREEDY)
    next(abandoned)
    streams = {text: model.generate(text, stream=True, **GREEDY) for text in ("Hello", "my name")}
    while sum(next(stream, None) is not None for stream in streams.values()):
        pass
    for text, stream in streams.items():
        assert stream.reply.tokens == model.generate(text, **GREEDY).tokens


@pytest.mark.parametrize("how", ["cancel", "close the session", "close the model"])
def test_another_thread_stops_a_long_prefill(model, how):
    expected, session, cancel = model.session().eval([1, 5]), model.session(), Watched()
    stop = {"cancel": cancel.set, "close the session": session.close}.get(how, model.close)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(session.eval, ENDLESS, cancel=cancel)
        assert cancel.busy.wait(DEADLINE)
        stop()
        with pytest.raises(nopal.NopalError, match="cancelled" if how == "cancel" else "closed"):
            call.result(DEADLINE)
    if how != "close the model":
        usable = session if how == "cancel" else model.session()
        assert np.array_equal(usable.eval([1, 5]), expected)


def test_a_step_can_be_cancelled_between_two_stages(model, monkeypatch):
    monkeypatch.setattr(step, "SLICE_SECONDS", 0)
    session, cancel, finished = model.session(), threading.Event(), []
    advance = step.Step.advance
    with monkeypatch.context() as patch, pytest.raises(nopal.CancelledError):
        patch.setattr(
            step.Step, "advance", lambda *given: finished.append(advance(*given)) or cancel.set()
        )
        session.eval([1, 5], cancel=cancel)
    assert (finished, session.tokens) == ([False], [])
    assert np.array_equal(session.eval([1, 6]), model.session().eval([1, 6]))


def test_ctrl_c_at_any_moment_leaves_the_model_usable(path):
    code = """
        import random, signal
        model = nopal.load(sys.argv[1], threads=2)
        expected = model.generate([1, 5], max_tokens=8, temperature=0).tokens
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        session = model.session()
        sys.unraisablehook = lambda _: os._exit(3)  # a finalizer swallowed the interrupt
        random.seed(0)
        for turn in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                session.generate([1, 5, 7] * (3000 if turn % 50 == 0 else 1), max_tokens=200)
                while True:
                    session.generate([1, 5], max_tokens=2)
            except KeyboardInterrupt:
                pass
            assert session.generate([1, 5], max_tokens=8, temperature=0).tokens == expected
    """
    python(code, path)


def test_ctrl_c_in_a_prefill_ends_nopal_run_with_130(path, tmp_path):
    (tmp_path / "prompt").write_text("7" * 500_000)
    code = """if True:
        import os, signal
        from nopal.cli import main
        from nopal.engine.step import Step
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run = Step.advance
        Step.advance = lambda *given: (run(*given), os.write(2, b"."))[0]
        main()
    """
    command = [sys.executable, "-c", code, "run", path, "--raw", "-f", tmp_path / "prompt"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        try:
            assert child.stderr.read(1) == b"."
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=DEADLINE)[1].strip(b".") == b""
            assert child.returncode == 130
        finally:
            child.kill()


def test_python_runs_while_c_computes(path):
    """With no forced switches, the main thread can run only if the other lets go of the GIL."""
    code = """
        import linecache, threading, time
        session = nopal.load(sys.argv[1], threads=1).session()
        sys.setswitchinterval(1000)
        thread = threading.Thread(target=session.eval, args=([5] * 500_000,), daemon=True)
        thread.start()
        for _ in range(2000):
            frames = sys._current_frames().values()
            lines = [linecache.getline(f.f_code.co_filename, f.f_lineno) for f in frames]
            if any("lib.np_run(" in line for line in lines):
                print("seen in C", flush=True)
                break
            time.sleep(0.001)
    """
    assert python(code, path) == "seen in C\n"


def test_the_program_can_exit_while_a_daemon_thread_generates(path):
    code = """
        import threading
        model = nopal.load(sys.argv[1], threads=3)
        stream = model.generate("Hi", stream=True, temperature=0, logit_bias={2: -1e9})
        busy = threading.Event()
        def read():
            for count, _ in enumerate(stream):
                if count == 50:
                    busy.set()
        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        print(busy.wait(60), thread.is_alive(), stream.reply.finish_reason)
    """
    assert python(code, path) == "True True None\n"


def test_more_threads_than_cores_give_the_same_logits(path, model):
    with nopal.load(path, threads=64) as crowded:
        found = crowded.session().eval(range(300), all_logits=True)
    assert np.array_equal(found, model.session().eval(range(300), all_logits=True))


@linux_only
def test_models_share_their_workers_and_idle_ones_have_no_threads(path):
    code = """
        import threading, time
        from nopal.engine import scheduler
        def threads():
            return set(os.listdir("/proc/self/task"))
        models = [nopal.load(sys.argv[1], threads=4) for _ in range(3)]
        others, idle, scheduler.IDLE_SECONDS = threads(), scheduler.IDLE_SECONDS, 100
        for model in models:
            model.session().eval(range(99))
        print(len(threads() - others))
        scheduler.IDLE_SECONDS = idle
        for model in models:
            model.session().eval(range(99))
        while threads() - others:
            time.sleep(0.01)
    """
    assert python(code, path) == f"{3 + 3}\n"  # an engine thread each, and one set of workers


def test_ctrl_c_ends_no_other_call_and_drops_no_other_cache(path):
    code = """
        import random, signal, threading
        model, stop, faults = nopal.load(sys.argv[1], threads=1, prefix_cache=0), [], []
        ask = dict(prompt=list(range(300, 340)), max_tokens=30, seed=1)
        expected, session = model.generate(**ask).tokens, model.session()
        session.generate(**ask)
        def neighbour():
            while not stop:
                reply = session.generate(**ask)
                assert (reply.tokens, reply.stats.cached_tokens) == (expected, 39)
        threading.excepthook = sys.unraisablehook = faults.append
        (other := threading.Thread(target=neighbour)).start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-2))
                while not faults:
                    model.session().eval([1, 5])
                    next(model.generate("Once", stream=True, max_tokens=9), None)
                    model.generate("Once", max_tokens=9, logits_processor=lambda _, x: x)
            except KeyboardInterrupt:
                pass
        stop.append(True)
        other.join()
        assert not faults, faults
    """
    python(code, path)


def test_a_signal_handler_may_close_a_model_that_two_threads_use(path, monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")
    code = """
        import random, signal, threading
        def talk(model, errors):
            try:
                while True:
                    model.generate("Hello", max_tokens=200, temperature=0)
            except nopal.NopalError as error:
                errors.append(str(error))
        random.seed(0)
        for _ in range(30):
            model, errors = nopal.load(sys.argv[1], threads=2, draft=sys.argv[1]), []
            (other := threading.Thread(target=talk, args=(model, errors))).start()
            signal.signal(signal.SIGALRM, lambda *_: model.close())
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.03))
            talk(model, errors)
            other.join()
            assert errors == ["this model is closed"] * 2, errors
    """
    python(code, path)


def test_a_caller_that_samples_slowly_holds_up_nobody(model):
    entered, release = threading.Event(), threading.Event()

    def slow(_, logits):
        entered.set()
        assert release.wait(DEADLINE)
        return logits

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model.generate, "Hello", logits_processor=slow, **GREEDY)
        assert entered.wait(DEADLINE)
        other = model.generate("Hello", **GREEDY)
        release.set()
        assert call.result(DEADLINE).tokens == other.tokens


def test_a_step_may_call_another_model_but_not_its_own(path, model):
    called = []

    class Plugin:
        @hookimpl(wrapper=True)
        def feed_forward(self):
            return ops.custom(lambda x: (called[0].session().eval([1]), x)[1], (yield))

    with nopal.load(path, plugins=[Plugin()]) as outer:
        called.append(model)
        assert np.array_equal(outer.session().eval([1, 5]), model.session().eval([1, 5]))
        called[0] = outer
        with pytest.raises(nopal.PluginError, match="inside one of its own steps"):
            outer.session().eval([1, 5])
