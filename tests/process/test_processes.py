"""Forks, pickles, exhausted memory and leaks."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nopal
from children import DEADLINE, linux_only, python
from nopal.engine import system
from nopal.testing import tiny_model

PROJECT = Path(__file__).parents[2]


def test_a_forked_child_gives_the_same_text_even_if_the_parent_was_busy(path):
    code = """
        import signal, threading
        model = nopal.load(sys.argv[1], threads=2)
        def text():
            return model.generate("Hello", max_tokens=16, seed=0).text
        def keep_busy():
            while True:
                text()
        expected = text()
        for turn in range(10):
            if turn == 1:
                threading.Thread(target=keep_busy, daemon=True).start()
            if (child := os.fork()) == 0:
                signal.alarm(60)
                same = text() == expected
                model.close()
                os._exit(0 if same else 1)
            assert os.waitpid(child, 0)[1] == 0
            assert text() == expected
    """
    python(code, path)


def test_a_model_pickles_by_reference_to_a_spawned_worker(path):
    code = """
        import multiprocessing, pickle
        model, options = nopal.load(sys.argv[1]), {"max_tokens": 16, "seed": 0}
        assert len(pickle.dumps(model)) < 1000
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            reply = pool.apply(model.generate, ["Hello"], options)
        assert reply.text == model.generate("Hello", **options).text != ""
    """
    python(code, path)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """25 MB of weights, and 32 KB of KV cache for each token."""
    tiny = tiny_model("llama", layers=4, hidden=256, ffn=1024, kv_heads=4, head_size=512)
    tiny.metadata["{arch}.context_length"] = 131072
    return tiny.write(tmp_path_factory.mktemp("large") / "large.gguf")


@linux_only
def test_memory_follows_the_tokens_and_close_frees_it_with_the_threads(large):
    code = """
        import time
        nopal.load(sys.argv[1], threads=1).close()
        threads, before = set(os.listdir("/proc/self/task")), status("VmRSS")
        model = nopal.load(sys.argv[1], threads=4)
        session = model.session()
        session.eval(range(8))
        assert 20_000 < status("VmRSS") - before < 45_000
        session.eval(range(504))
        full = status("VmRSS")
        assert len(set(os.listdir("/proc/self/task")) - threads) >= 3
        model.close()
        assert full - status("VmRSS") > 36_000
        while set(os.listdir("/proc/self/task")) - threads:
            time.sleep(0.01)
    """
    python(code, large)


def test_an_impossible_request_names_its_size(large, monkeypatch):
    with nopal.load(large) as model:
        monkeypatch.setattr(system, "available_memory", lambda: 1 << 30)
        with pytest.raises(nopal.OutOfMemoryError, match=r"131072 tokens needs 4\.0 GiB"):
            model.session().eval([5] * 131072)


@linux_only
def test_a_refused_allocation_or_thread_is_an_error(large):
    code = """
        import resource
        def starved(call, kib=12_000):
            resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + kib << 10, -1))
            try:
                call()
            except nopal.OutOfMemoryError as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        crowded, model = (nopal.load(sys.argv[1], threads=n) for n in (40, 1))
        session, expected = model.session(), model.session().eval([1, 5])
        starved(lambda: nopal.load(sys.argv[1]))
        starved(lambda: crowded.session().eval([1]), 30_000)
        starved(lambda: session.eval([5] * 4000))
        starved(lambda: session.eval([5] * 100_000, all_logits=True))
        assert (session.eval([1, 5]) == expected).all()
        assert (crowded.session().eval([1, 5]) == expected).all()
    """
    weights, threads, prefill, results = python(code, large).splitlines()
    assert "weights" in weights and "40 threads" in threads
    assert re.search("KV cache|working memory", prefill) and "100000 tokens" in results


def script(name, *arguments):
    command = [sys.executable, PROJECT / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=DEADLINE).stdout


@linux_only
def test_200_cycles_and_a_10000_token_conversation_leak_nothing(path):
    for job, growth in json.loads(script("benchmarks/leaks.py", path)).items():
        assert (growth["threads"], growth["files"]) == (0, 0), job
        assert growth["resident_kib"] < 4096 and growth["mappings"] < 20, (job, growth)
        assert growth["python_blocks"] < 1000, (job, growth)


def test_the_integration_page_runs(path, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/integration.md").read_text(), re.S)
    assert len(blocks) >= 5
    (tmp_path / "model.gguf").symlink_to(path)
    python("os.chdir(sys.argv[1])\n" + "\n".join(blocks), tmp_path)


@linux_only
def test_requests_that_together_pass_a_memory_limit_stay_within_it(large):
    """The limit is on resident memory, as a cgroup's is."""
    code = """
        from nopal.engine import system
        model = nopal.load(sys.argv[1], threads=1)
        model.generate([5] * 256, max_tokens=1)
        limit = status("VmRSS") + (48 + 40) * 1024
        system.available_memory = lambda: 1024 * (limit - status("VmRSS"))
        prompts = [[300 + i] * 450 for i in range(7)]  # 16 MiB each
        assert len(model.generate_batch(prompts, max_tokens=8)) == 7
        assert status("VmHWM") < limit, (status("VmHWM"), limit)
    """
    python(code, large)
