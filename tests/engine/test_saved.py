"""Saved sessions go on with the same bits."""

import json
import struct
import zlib

import numpy as np
import pytest

import nopal
from decoders import decoder, ids, options, outcome
from scripted import chatml_file, saying, user


@pytest.mark.parametrize("length", [0, 1, 64, 230])
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_session_goes_on_in_another_model_object(path, tmp_path, length, kv_type):
    first, second = (nopal.load(path, kv_type=kv_type, prefix_cache=0) for _ in range(2))
    session = first.session()
    if length:
        session.eval(ids(length))
    session.save(tmp_path / "s")
    loaded, prompt = second.load_session(tmp_path / "s"), ids(length) + ids(3, seed=1)
    assert loaded.tokens == session.tokens
    found, expected = (each.generate(prompt, **options()) for each in (loaded, session))
    assert (outcome(found), found.stats.cached_tokens) == (outcome(expected), length)


def test_a_cache_that_was_computed_another_way_is_computed_again(path, alone, tmp_path):
    session = nopal.load(path, kv_type="q8_0").session()
    session.eval(ids(70))
    session.save(tmp_path / "s")
    found = alone.load_session(tmp_path / "s").eval([7])
    np.testing.assert_array_equal(found, alone.session().eval([*ids(70), 7]))


@pytest.fixture
def saved(tmp_path):
    model = nopal.load(decoder("plain").write(tmp_path / "m.gguf"), prefix_cache=0)
    session = model.session()
    session.eval(ids(20))
    session.save(tmp_path / "s")
    return model, tmp_path / "s"


def test_a_file_holds_nothing_of_the_requests_that_shared_its_pages(saved, tmp_path, steps):
    model = nopal.load(saved[0].path)
    model.generate(ids(20)[:19], **options(max_tokens=30))
    session = model.session()
    session.eval(ids(20))
    assert steps[-1] == [(19, 1, 0)]
    session.save(tmp_path / "shared")
    assert (tmp_path / "shared").read_bytes() == saved[1].read_bytes()


def test_damage_anywhere_is_refused(saved):
    model, file = saved
    data = file.read_bytes()
    places = [*range(30), *range(30, len(data), len(data) // 40), len(data) - 1]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for damaged in (*flipped, *(data[:at] for at in places), data + b"\n"):
        file.write_bytes(damaged)
        with pytest.raises(nopal.InputError, match=r"damaged|not a saved session"):
            model.load_session(file)


def test_another_model_a_short_context_and_a_bad_path_are_refused(saved, tmp_path):
    model, file = saved
    with pytest.raises(nopal.InputError, match=r"another model.*m\.gguf"):
        nopal.load(decoder("plain", seed=1).write(tmp_path / "b.gguf")).load_session(file)
    with pytest.raises(nopal.ContextError):
        nopal.load(model.path, context=10).load_session(file)
    for bad, cause in ((tmp_path / "none", "No such file"), (tmp_path, "folder"), (3, "path")):
        with pytest.raises(nopal.InputError, match=cause):
            model.load_session(bad)
    with pytest.raises(nopal.NopalError, match="no folder"):
        model.session().save(tmp_path / "none" / "s")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    model, file = saved
    before, session = file.read_bytes(), model.load_session(file)
    session.eval([5])
    monkeypatch.setattr("nopal.engine.snapshots.contents", lambda *_: (1 / 0 for _ in "a"))
    with pytest.raises(ZeroDivisionError):
        session.save(file)
    assert file.read_bytes() == before
    assert not list(file.parent.glob("*.part"))


@pytest.mark.posix
def test_a_file_is_private_and_a_link_to_it_stays_one(saved, tmp_path):
    model, file = saved
    file.chmod(0o644)
    (link := tmp_path / "link").symlink_to(file)
    session = model.load_session(link)
    session.eval([5])
    session.save(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert model.load_session(file).tokens == [*ids(20), 5]


@pytest.mark.parametrize("content", [b"my notes", b"NOPAL", b"GGUF" + bytes(99)])
@pytest.mark.posix
def test_a_file_that_is_no_session_is_never_replaced(saved, tmp_path, content):
    (other := tmp_path / "other").write_bytes(content)
    (link := tmp_path / "link").symlink_to(other)
    for name in (other, link):
        with pytest.raises(nopal.InputError, match="not a saved session"):
            saved[0].session().save(name)
    assert other.read_bytes() == content
    other.write_bytes(b"")  # as tempfile leaves it
    saved[0].session().save(other)
    assert saved[0].load_session(other).tokens == []


def test_a_session_too_large_for_the_memory_is_refused_before_it_is_read(path, tmp_path):
    session = nopal.load(path).session()
    session.eval(ids(300))
    session.save(tmp_path / "s")
    model = nopal.load(path)
    pool = model._engine.scheduler.pool
    pool.limit = (tmp_path / "s").stat().st_size // 2
    with pytest.raises(nopal.OutOfMemoryError, match="loading a session of 300 tokens needs"):
        model.load_session(tmp_path / "s")
    assert not pool._pages


def test_a_chats_own_tokens_for_its_replies_come_back(tmp_path):
    model = nopal.load(chatml_file(tmp_path / "m.gguf"), prefix_cache=0)
    session = model.session()
    first = session.chat(user("Hi"), **saying(model, b"Hello world"))
    session.save(tmp_path / "s")
    messages = [*user("Hi"), first.message, *user("my name")]
    found, expected = (
        s.chat(messages, **options()) for s in (model.load_session(tmp_path / "s"), session)
    )
    assert (outcome(found), found.stats.cached_tokens) == (
        outcome(expected),
        expected.stats.cached_tokens,
    )


def test_version_1_opens_as_the_docs_describe_it(saved):
    """Written from docs/sessions.md alone, with a cache that no release can use."""
    import hashlib

    import gguf

    model, file = saved
    digest = hashlib.sha256()
    for tensor in sorted(gguf.GGUFReader(model.path).tensors, key=lambda tensor: tensor.name):
        shape, data = tensor.shape.tolist()[::-1], tensor.data.tobytes()
        digest.update(json.dumps([tensor.name, shape, int(tensor.tensor_type)]).encode())
        size = min(256, len(data))
        for at in (0, (len(data) - size) // 2, len(data) - size):
            digest.update(data[at : at + size])
    fields = {
        "model": digest.hexdigest(),
        "model_name": "m",
        "tokens": [1, 300, 301],
        "replies": [],
    }
    header = json.dumps(fields | {"cache_key": "", "cached": 3, "parts": [2]}).encode()
    start = struct.pack("<8sIQI", b"NOPALSES", 1, len(header), zlib.crc32(header))
    file.write_bytes(start + header + b"ab" + struct.pack("<I", zlib.crc32(b"ab")))
    found = model.load_session(file).eval([7])
    np.testing.assert_array_equal(found, model.session().eval([1, 300, 301, 7]))
