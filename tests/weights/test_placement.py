"""Weights give the same bits wherever they lie, and a file that changes never gives other ones."""

import os
import shutil
import threading

import numpy as np
import pytest

import nopal
from children import linux_only, python
from nopal.cli.options import open_model
from nopal.engine import placement, system
from nopal.engine.weights import Weights
from nopal.testing import tiny_model

IDS = list(range(300, 340))


def write(folder, name="m.gguf", type="Q8_0", **options):
    """K and V have 48 rows, so some panels are not full."""
    return tiny_model("llama", hidden=96, ffn=160, **options).write(folder / name, type)


def logits(model):
    session = model.session()
    rows = [session.eval(IDS, all_logits=True), session.eval([7, 8, 9], all_logits=True)]
    return np.concatenate([*rows, [session.eval([token]) for token in IDS[:12]]])


def weights_of(model):
    return model._base.engine.weights


@pytest.fixture
def load(monkeypatch):
    """Load as if the model were large, with room for so many bytes, and by default no packers."""

    def loading(path, room=float("inf"), packers=False, **options):
        with monkeypatch.context() as patch:
            patch.setattr(placement, "SMALL_MODEL", -1)
            patch.setattr(placement, "room", lambda: room)
            if not packers:
                idle = threading.Thread(target=int)
                idle.start()
                patch.setattr(Weights, "_start_packers", lambda self, _: self._packers.append(idle))
            return nopal.load(path, prefix_cache=0, draft=None, **options)

    return loading


def reads(model):
    return weights_of(model)._panels._loading.reads


@pytest.mark.parametrize("type", ["F32", "F16", "BF16", "Q4_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize("experts", [0, 8])
def test_the_bits_and_the_checksum_do_not_depend_on_the_room(tmp_path, load, type, experts):
    path = write(tmp_path, type=type, experts=experts)
    with nopal.load(path, threads=1) as model:
        expected, checksum = logits(model), weights_of(model).checksum()
        whole = weights_of(model).nbytes
    for room, threads, packers in (0, 3, False), (whole // 2, 2, True), (2 * whole, 3, True):
        with load(path, room, packers, threads=threads) as model:
            assert weights_of(model).nbytes <= room
            assert (weights_of(model).from_disk > 0) == (room < whole)
            assert weights_of(model).checksum() == checksum
            assert np.array_equal(logits(model), expected)


def test_the_checksum_sees_any_byte_of_a_matrix(tmp_path, load):
    path = write(tmp_path)
    with load(path, 0) as model:
        before = weights_of(model).checksum()
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)
    with load(path, 0) as model:
        assert weights_of(model).checksum() != before


def test_the_first_step_keeps_nothing_and_after_the_second_no_matrix_is_read(tmp_path, load):
    with load(write(tmp_path, tied=True), threads=2) as model:
        session, panels = model.session(), weights_of(model)._panels
        assert reads(model) == 0
        session.eval([1])
        assert panels.unfilled() == weights_of(model).nbytes
        session.eval([2])
        before = reads(model)
        session.eval(IDS)
        assert (panels.unfilled(), reads(model)) == (0, before)


@pytest.mark.parametrize("length, whole", [(3, False), (40, True)])
def test_a_long_prompt_leaves_no_expert_of_the_last_layer_to_read(tmp_path, load, length, whole):
    path = write(tmp_path, experts=16, tied=True)
    with load(path, threads=3) as model, nopal.load(path) as expected:
        session, weights = model.session(), weights_of(model)._panels.weights
        session.eval([1])
        row = session.eval(IDS[:length])
        last = [w.missing for tensor, w in weights.items() if tensor.name.startswith("blk.1.")]
        assert (sum(last) == 0) == whole
        assert np.array_equal(row, expected.session().eval([1, *IDS[:length]]))
        assert np.array_equal(logits(model), logits(expected))


@pytest.mark.posix
def test_packers_fill_the_memory_of_an_idle_model_which_then_needs_no_file(tmp_path, load):
    path = write(tmp_path, experts=8)
    with nopal.load(path) as model:
        expected = logits(model)
    with load(path, packers=True, threads=4) as model:
        for packer in weights_of(model)._packers:
            packer.join()
        os.truncate(path, 0)
        assert np.array_equal(logits(model), expected)


def test_only_experts_that_are_used_get_memory_and_no_more_than_there_is(tmp_path, load):
    path = write(tmp_path, experts=64)
    with load(path, path.stat().st_size // 2, threads=1) as model:
        weights, session = weights_of(model), model.session()
        panels, plan = weights._panels, weights._plan
        assert not any("_exps" in tensor.name for tensor in plan.held)
        assert all("_exps" in tensor.name for tensor in plan.experts)

        def held():
            return sum(bool(panels.weights[t].places[e]) for t in plan.experts for e in range(64))

        session.eval([5])
        assert held() == 2 * 2 * 3  # layers, choices and matrices
        first = reads(model)
        for _ in range(3):
            session.reset()
            before = reads(model)
            session.eval([5])
        assert first > 50 and reads(model) == before + 1  # the embedding's row
        for token in range(300, 500):
            session.eval([token])
        assert 0.95 * weights.nbytes < panels._given <= weights.nbytes


def test_a_large_table_stays_in_the_file(tmp_path, load, monkeypatch):
    path = write(tmp_path)
    with nopal.load(path) as model:
        expected, whole = logits(model), weights_of(model).nbytes
    monkeypatch.setattr(placement, "LARGE_TABLE", 1000)
    with nopal.load(path) as model:
        assert (whole - weights_of(model).nbytes, weights_of(model).from_disk) == (512 * 102, 0)
        assert np.array_equal(logits(model), expected)


def test_memory_that_is_promised_to_one_model_is_not_offered_to_the_next(
    tmp_path, load, monkeypatch
):
    monkeypatch.setattr(system, "available_memory", lambda: 1 << 30)
    monkeypatch.setattr(system, "allocatable_memory", lambda: None)
    before = placement.room()
    with load(write(tmp_path)) as model:
        assert placement.room() == before - weights_of(model).nbytes
    assert placement.room() == before


@pytest.mark.parametrize(("room", "on_terminal"), [(0, True), (0, False), (float("inf"), True)])
def test_a_terminal_is_told_of_a_model_that_runs_from_disk(
    tmp_path, monkeypatch, capsys, room, on_terminal
):
    monkeypatch.setattr(placement, "SMALL_MODEL", -1)
    monkeypatch.setattr(placement, "room", lambda: room)
    monkeypatch.setattr("sys.stderr.isatty", lambda: on_terminal)
    open_model(str(write(tmp_path))).close()
    assert ("MiB of the weights do not fit" in capsys.readouterr().err) == (
        on_terminal and not room
    )


def overwrite(path, other):
    with path.open("r+b") as file:
        file.write(other.read_bytes())


def overwrite_and_restore_the_time(path, other):
    before = path.stat()
    overwrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMLESS = {
    "deleted": lambda path, other: path.unlink(),
    "replaced": lambda path, other: other.replace(path),
    "renamed": lambda path, other: path.rename(path.with_name("old")),
    "linked": lambda path, other: path.with_name("link").hardlink_to(path),
    "protected": lambda path, other: path.chmod(0o400),
}
HARMFUL = {
    "emptied": lambda path, other: os.truncate(path, 0),
    "halved": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "copied over": lambda path, other: shutil.copyfile(other, path),
    "overwritten": overwrite,
    "overwritten, with its old time": overwrite_and_restore_the_time,
}


@pytest.fixture
def pair(tmp_path):
    """Two models of one size, and a clock that has moved on since the first was written."""
    path, other = write(tmp_path), write(tmp_path, "other.gguf", seed=1)
    while other.stat().st_ctime_ns == path.stat().st_ctime_ns:
        other.touch()
    return path, other


@pytest.mark.parametrize("harm", HARMLESS)
@pytest.mark.posix
def test_a_file_that_keeps_its_bytes_gives_the_old_replies(pair, load, harm):
    with load(pair[0], 0) as model:
        expected = logits(model)
        HARMLESS[harm](*pair)
        assert np.array_equal(logits(model), expected)


@pytest.mark.parametrize("room", [0, float("inf")])
@pytest.mark.parametrize("harm", HARMFUL)
@pytest.mark.posix
def test_a_file_whose_bytes_change_is_an_error_from_then_on(pair, load, harm, room):
    with load(pair[0], room, threads=2) as model:
        model.session().eval([1])
        HARMFUL[harm](*pair)
        for _ in range(3):
            with pytest.raises(nopal.ModelError, match=r"m\.gguf was (cut short|changed)"):
                model.generate("Hello", max_tokens=2)


@pytest.mark.posix
def test_what_packers_read_from_a_changed_file_is_never_used(pair, load):
    with load(pair[0]) as model:
        overwrite(*pair)
        weights_of(model)._panels.pack(in_background=True)
        assert weights_of(model)._panels.unfilled() == 0
        with pytest.raises(nopal.ModelError, match="was changed"):
            model.session().eval([1])


@pytest.mark.posix
def test_a_read_that_fails_once_fails_one_call(pair, load, tmp_path):
    with load(pair[0], 0) as model:
        expected = logits(model)
        weight = [*weights_of(model)._panels.weights.values()][-1]
        file, weight.file = weight.file, os.open(tmp_path, os.O_RDONLY)
        with pytest.raises(nopal.ModelError, match=r"m\.gguf: Is a directory"):
            logits(model)
        os.close(weight.file)
        weight.file = file
        assert np.array_equal(logits(model), expected)


def test_a_draft_model_outlives_the_file_object_that_it_was_loaded_from(pair, monkeypatch):
    with nopal.load(pair[0], draft=None) as model:
        expected = model.generate("Hello", max_tokens=12, temperature=0).tokens
    monkeypatch.setattr(placement, "SMALL_MODEL", -1)
    monkeypatch.setattr(placement, "room", lambda: 0)
    with nopal.load(pair[0], draft=pair[1]) as model:
        assert model.generate("Hello", max_tokens=12, temperature=0).tokens == expected
        assert model._base.draft_engine.weights._panels._loading.reads > 0


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """100 MB, nearly all of it experts."""
    model = tiny_model("llama", hidden=256, ffn=512, experts=64)
    return model.write(tmp_path_factory.mktemp("large") / "large.gguf")


@linux_only
def test_a_model_runs_under_a_limit_on_memory_that_is_less_than_its_size(large):
    code = """
        import hashlib, resource
        nopal.load, nopal.load_tokenizer(sys.argv[1])
        if sys.argv[2] == "limited":
            resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 70_000 << 10, -1))
        model = nopal.load(sys.argv[1], threads=1)
        session = model.session()
        rows = [session.eval(range(300, 320)), *(session.eval([t]) for t in range(400, 420))]
        print(model._base.engine.weights.from_disk > 0, hashlib.sha256(b"".join(rows)).hexdigest())
    """
    free, limited = (python(code, large, how).split() for how in ("free", "limited"))
    assert (free[0], limited[0]) == ("False", "True") and free[1] == limited[1]


@linux_only
def test_children_forked_straight_after_a_load_share_the_weights(large):
    code = """
        model = nopal.load(sys.argv[1], threads=2)
        if (child := os.fork()) == 0:
            before, session = status("RssAnon"), model.session()
            for _ in range(3):
                session.eval(range(300, 380))
            os._exit(status("RssAnon") - before > 20_000 or before < 100_000)
        assert os.waitpid(child, 0)[1] == 0
    """
    python(code, large)


@linux_only
def test_closing_during_the_read_leaves_no_thread_file_or_memory(large):
    code = """
        import threading
        nopal.load(sys.argv[1]).close()
        files, before = os.listdir("/proc/self/fd"), status("VmData")
        for _ in range(5):
            model = nopal.load(sys.argv[1], threads=2)
            model.close()
            assert not [each for each in threading.enumerate() if each.name == "nopal-load"]
        assert os.listdir("/proc/self/fd") == files and status("VmData") - before < 50_000
        model = nopal.load(sys.argv[1], threads=4)  # and the process may end in the middle of one
    """
    python(code, large)
