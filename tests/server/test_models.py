"""Several models at one address: their names, their loading and their unloading."""

import threading
from contextlib import closing

import click
import openai
import pytest

import nopal
from nopal.cli.serve import _catalog
from nopal.server import slots
from nopal.server.catalog import Catalog
from nopal.server.failures import Failure
from nopal.server.slots import Pool, Slot
from nopal.sources import cache, names
from nopal.testing import tiny_model
from scripted import chatml_file, user
from served import generating, serving, until

ONE = {"threads": 1}
ASK = {"messages": user("Hi"), "seed": 1, "max_tokens": 8}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "broken.gguf").write_bytes(b"GGUF")
    pooled = tiny_model("llama", metadata={"llama.pooling_type": 1})
    return {
        "broken": folder / "broken.gguf",
        "a": chatml_file(folder / "a.gguf", layers=1),
        "b": chatml_file(folder / "b.gguf", layers=2),
        "c": chatml_file(folder / "c.gguf", layers=3),
        "embedder": pooled.write(folder / "embedder.gguf"),
    }


@pytest.fixture
def catalog(files):
    catalog = Catalog([Slot(name, path, ONE) for name, path in files.items()])
    with closing(catalog.pool):
        yield catalog


def loaded(server):
    return [m["name"].removesuffix(":latest") for m in server.ask("GET", "/api/ps")[1]["models"]]


def test_a_request_chooses_its_model_which_loads_then(files, catalog):
    with serving(catalog) as server, server.client() as client:
        assert ([model.id for model in client.models.list()], loaded(server)) == ([*files], [])
        with pytest.raises(openai.InternalServerError, match=r"broken.gguf"):
            client.chat.completions.create(model="broken", **ASK)
        for asked, name in [("b", "b"), ("A:latest", "a"), ("", "a")]:
            got = client.chat.completions.create(model=asked, **ASK)
            with nopal.load(files[name], **ONE) as model:
                assert (got.model, got.choices[0].message.content) == (name, model.chat(**ASK).text)
        assert client.embeddings.create(model="", input="Hi").model == "embedder"
        assert loaded(server) == ["b", "a", "embedder"]


def test_a_name_is_never_a_path_or_a_download(files, catalog):
    with serving(catalog) as server:
        for path, body in generating("Hi").items():
            for name in (str(files["a"]), "a.gguf", "smollm2"):
                status, answer = server.ask("POST", path, body | {"model": name})
                assert (status, "the models are broken, a, b" in str(answer)) == (404, True)
        assert server.ask("POST", "/api/pull", {"model": "smollm2"})[0] == 403


def test_a_chat_model_embeds_only_for_a_request_that_names_it(files):
    chat, embedder = (Catalog([Slot(name, files[name])]) for name in ("a", "embedder"))
    assert chat.pick("gpt-4o", "completion")[0] == chat.pick("a", "embedding")[0] == "a"
    assert embedder.pick("text-embedding-3-small", "embedding")[0] == "embedder"
    for name in ("text-embedding-3-small", ""):
        with pytest.raises(Failure, match=r"a is a chat model\. Serve an embedder"):
            chat.pick(name, "embedding")
    with pytest.raises(Failure, match="a is a chat model, and cannot rerank"):
        chat.pick("any", "rerank")


@pytest.fixture
def tight(files, monkeypatch):
    """A pool with the memory for two models, and three of them."""
    monkeypatch.setattr(slots, "room", lambda: 0 if len(pool.loaded()) > 1 else 1 << 40)
    with closing(pool := Pool()):
        yield pool, *(Slot(name, files[name], ONE) for name in "abc")


def test_the_model_that_was_idle_longest_makes_room(tight):
    pool, a, b, c = tight
    for slot in (a, b, a):
        pool.preload(slot)
    model = b.models["b"]
    pool.preload(c)
    assert (pool.loaded(), model.closed) == ([a, c], True)


def test_a_model_that_is_answering_stays_and_the_load_waits_for_it(tight):
    pool, a, b, c = tight
    for slot in (a, b):
        pool.hold(slot)
        pool.load(slot)
    (loading := threading.Thread(target=pool.preload, args=[c])).start()
    loading.join(0.3)
    assert (loading.is_alive(), pool.loaded()) == (True, [a, b])
    pool.release(b)
    loading.join()
    assert pool.loaded() == [a, c]


def test_a_load_that_runs_out_of_memory_makes_room_and_tries_again(tight):
    pool, a, b, _ = tight

    def load():
        if pool.loaded():
            raise nopal.OutOfMemoryError("no room")
        return Slot.load(b)

    pool.preload(a)
    b.load = load
    pool.preload(b)
    assert pool.loaded() == [b]


def test_a_slow_load_holds_up_no_model_that_is_loaded(catalog):
    release, slow = threading.Event(), catalog.served()["b"]
    slow.load = lambda: release.wait(30) and Slot.load(slow)
    catalog.pool.preload(catalog.served()["a"])
    with serving(catalog, sessions=1) as server:
        waiting = server.send("POST", "/v1/chat/completions", ASK | {"model": "b"})
        server.wait_for(running=0, waiting=1)
        assert server.ask("POST", "/v1/chat/completions", ASK | {"model": "a"})[0] == 200
        release.set()
        assert waiting.getresponse().status == 200


def test_keep_alive_loads_and_unloads(catalog):
    slot = catalog.served()["a"]
    with serving(catalog) as server:

        def ask(keep_alive, **fields):
            body = {"model": "a", "keep_alive": keep_alive, **fields}
            return server.ask("POST", "/api/generate", body)[1]["done_reason"]

        assert (ask("1h30m"), loaded(server), slot.keep_alive) == ("load", ["a"], 5400)
        assert (ask(0), loaded(server)) == ("unload", [])
        until(lambda: not slot.models)
        assert ask("20ms", **generating("Hi")["/api/generate"]) == "length"
        until(lambda: not slot.models)
        assert (ask("-1m"), loaded(server), slot.keep_alive) == ("load", ["a"], float("inf"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NOPAL_HOME", str(tmp_path))


def test_with_no_model_named_the_cache_is_served_as_it_changes(files, home):
    catalog = _catalog((), {}, ONE, False)
    with pytest.raises(Failure, match="nopal pull"):
        catalog.pick("smollm2")
    cache.remember(repo := str(names.identify("smollm2")), [files["a"]])
    cache.remember("/home/ann/tuned", [files["b"]])
    assert catalog.pick(repo) == catalog.pick("smollm2:latest") == catalog.pick("smollm2")
    assert {name: slot.path for name, slot in catalog.served().items()} == {
        "smollm2": files["a"],
        "tuned": files["b"],
    }


def test_pulling_when_it_is_allowed(files, home, monkeypatch):
    def pull(name, progress):
        progress("Downloading", 1, 2)
        cache.remember(name, [files["b"]])

    monkeypatch.setattr(nopal.sources, "pull", pull)
    with serving(_catalog((str(files["a"]),), {}, ONE, True), allow_pull=True) as server:
        for path in (files["a"], files["a"].with_name("absent.gguf")):
            status, body = server.ask("POST", "/api/pull", {"model": str(path)})
            assert (status, "neither an alias nor" in body["error"]) == (404, True)
        with closing(server.send("POST", "/api/pull", {"model": "me/new"})) as connection:
            assert connection.getresponse().read().endswith(b'{"status":"success"}\n')
        assert [model.id for model in server.client().models.list()] == ["a.gguf", "me/new"]


def test_the_options_that_describe_one_model_are_for_the_first(files, tmp_path):
    (twin := tmp_path / "a.gguf").symlink_to(files["b"])
    models = (str(files["c"]), str(files["a"]), str(twin))
    served = _catalog(models, {}, options := ONE | {"chat_template": "T"}, False).served()
    assert {name: slot.options for name, slot in served.items()} == {
        "c.gguf": options,
        **dict.fromkeys(models[1:], ONE),
    }
    with pytest.raises(click.UsageError, match="give the MODEL"):
        _catalog((), {}, options, False)
