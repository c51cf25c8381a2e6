"""Files, folders, split models and the cache. The hub is there to show that it is not asked."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nopal
from hf_folders import edit_json, gguf_contents, random_weights, write_folder
from nopal import sources
from nopal.errors import InputError, ModelError
from nopal.sources import cache, names
from nopal.testing import tiny_model
from split_files import split_gguf


@pytest.fixture(autouse=True)
def no_requests(hub):
    yield
    assert hub.requests == []


def test_a_file_or_a_ready_name_imports_nothing_heavy(tmp_path):
    file = tmp_path / "model.gguf"
    file.write_bytes(b"GGUF")
    cache.remember("me/ready", [file])
    script = (
        "import sys, nopal\n"
        "before = set(sys.modules)\n"
        "from nopal.sources import resolve\n"
        "assert resolve(sys.argv[1]) == resolve('me/ready')\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    imported = subprocess.check_output([sys.executable, "-c", script, file], text=True).split()
    assert set(imported) - sys.stdlib_module_names == {"nopal"}


def test_a_folder_converts_again_only_when_it_changes(tmp_path):
    folder = write_folder(tmp_path / "mi modelo ñ")
    first = sources.resolve(folder)
    (folder / "README.md").write_text("not part of the model")
    assert sources.resolve(f"{folder}/", progress=pytest.fail) == first
    edit_json(folder / "config.json", rope_theta=1234.0)
    metadata, before = gguf_contents(sources.resolve(folder))
    assert metadata["llama.rope.freq_base"] == 1234.0
    write_folder(folder, random_weights(seed=1))
    last = sources.resolve(folder)
    assert not np.array_equal(gguf_contents(last)[1]["output.weight"], before["output.weight"])
    assert list(cache.root().rglob("*.gguf")) == [last]


def test_the_cache_can_move_and_mends_itself(tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "model")
    name = sources.resolve(folder).name
    monkeypatch.setenv("NOPAL_HOME", str(shutil.move(os.environ["NOPAL_HOME"], tmp_path / "new")))
    (entry,) = cache.entries()
    assert entry.files[0].name == name
    entry.files[0].with_name("entry.json").write_bytes(b"\0")
    assert cache.entries() == []
    assert sources.resolve(folder, progress=pytest.fail) == entry.files[0]
    entry.files[0].unlink()
    assert sources.resolve(folder).exists()


def test_a_version_1_cache_is_opened():
    digest = hashlib.sha256(b"me/model-1.5:q4_0").hexdigest()[:16]
    place = Path(os.environ["NOPAL_HOME"], "v1", f"model-1-5-q4-0-{digest}")
    place.mkdir(parents=True)
    (place / "any.gguf").write_bytes(b"GGUF")
    record = {"name": "me/Model-1.5:Q4_0", "files": ["any.gguf"], "added later": 1}
    (place / "entry.json").write_text(json.dumps(record))
    assert sources.resolve("me/Model-1.5:Q4_0") == place / "any.gguf"


def test_a_cache_that_cannot_be_made_says_how_to_move_it(tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "model")
    monkeypatch.setenv("NOPAL_HOME", str(folder / "config.json"))
    with pytest.raises(ModelError, match="set NOPAL_HOME"):
        sources.resolve(folder)


def test_a_path_wins_over_a_name_unless_it_holds_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mistral").mkdir()
    assert isinstance(names.identify("mistral"), names.Name)
    for name in ("mistral", "me/local"):
        write_folder(tmp_path / name)
        assert names.identify(name) == Path(name)
    assert names.identify("~/me/local") == tmp_path / "me" / "local"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models/absent.gguf", "cannot open models/absent.gguf: No such file"),
        ("./me/absent", "cannot open"),
        (Path("smollm2"), "cannot open smollm2"),
        ("x" * 5000 + ".gguf", "too long"),
        ("smolm2", "The aliases are: .*smollm2"),
        ("llama3.2:3b-text-q4_0", "not an alias, but these are: llama3.2, llama3.2:1b"),
        ("https://ollama.com/library/unheard", "'unheard' is not a file"),
        ("https://example.com/a/b.gguf", "download the file"),
        ("https://huggingface.co/datasets/me", "not a model's address"),
        ("empty", "is a folder with no config.json"),
        (".", "name one of them, such as a.gguf"),
    ],
    ids=range(11),
)
def test_what_is_not_a_model_is_explained(tmp_path, monkeypatch, model, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("a.gguf").touch()
    with pytest.raises(ModelError, match=message):
        sources.resolve(model)


@pytest.mark.parametrize("model", ["", None, 3, b"a.gguf", "a\0b"])
def test_a_model_is_a_path_or_a_name(model):
    with pytest.raises(InputError, match="a path or a name"):
        sources.resolve(model)


@pytest.mark.parametrize(
    ("pasted", "alias", "quant"),
    [
        ("llama3.2:latest", "llama3.2", "Q4_K_M"),
        ("Llama3.2:1B", "llama3.2:1b", "Q4_K_M"),
        ("llama3.2:1b-instruct-q8_0", "llama3.2:1b", "q8_0"),
        ("llama3.2:1b-instruct-q5_K_M", "llama3.2:1b", "q5_K_M"),
        ("llama3.2:1b-fp16", "llama3.2:1b", "fp16"),
        ("llama3.2:1b:UD-Q4_K_XL", "llama3.2:1b", "UD-Q4_K_XL"),
        ("mistral:instruct", "mistral", "Q4_K_M"),
        ("https://ollama.com/library/llama3.2:1b", "llama3.2:1b", "Q4_K_M"),
    ],
)
def test_ollamas_tags_are_understood(pasted, alias, quant):
    assert names.identify(pasted) == names.Name(names.aliases()[alias].split(":")[0], quant)


def test_a_fork_waits_for_another_threads_import():
    script = """
import faulthandler, os, sys, threading
from nopal import NopalError
from nopal.sources import resolve

def refuses():
    try:
        resolve("no-such-alias")
    except NopalError:
        return True

inside, forking = threading.Event(), threading.Event()

def pause(event, details):
    if event == "import" and details[0] == "nopal.hooks.registry" and not inside.is_set():
        inside.set()
        forking.wait()

sys.addaudithook(pause)
os.register_at_fork(before=forking.set)
threading.Thread(target=refuses).start()
assert inside.wait(100)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(20, exit=True)
    os._exit(not refuses())
sys.exit(bool(os.waitpid(child, 0)[1]))
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=60)


def logits(path):
    with nopal.load(path, threads=1) as model:
        return model.session().eval([1, 300, 7, 41], all_logits=True)


def test_any_shard_gives_the_single_files_logits_and_a_missing_one_is_named(tmp_path):
    whole = tiny_model("llama").write(tmp_path / "whole.gguf", "Q8_0")
    shards = split_gguf(whole, tmp_path / "my model.gguf")
    assert len(shards) == 3
    for shard in shards:
        np.testing.assert_array_equal(logits(shard), logits(whole))
    for missing, given in ((shards[2], shards[0]), (shards[0], shards[1])):
        missing.unlink()
        with pytest.raises(ModelError, match=f"missing: .*{missing.name}"):
            nopal.load(given)
