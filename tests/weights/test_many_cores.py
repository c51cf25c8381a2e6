"""64 threads give one thread's bits, and threads stay on one node of an imitation of /sys."""

import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import nopal
from children import linux_only
from nopal.engine import memory, numa, placement, system
from nopal.engine.native import ffi, lib
from nopal.testing import tiny_model


@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize("room", [0, float("inf")])
def test_the_thread_count_64_gives_the_same_bits(tmp_path, monkeypatch, experts, room):
    path = tiny_model("llama", context=1024, experts=experts).write(tmp_path / "m.gguf", "Q8_0")
    ids = np.random.default_rng(0).integers(0, 512, 600).tolist()

    def logits(threads):
        with nopal.load(path, threads=threads) as model:
            session, cuts = model.session(), [0, 530, 570, 590, 598, 599, 600]
            parts = [ids[start:end] for start, end in itertools.pairwise(cuts)]
            return np.concatenate([session.eval(part, all_logits=True) for part in parts])

    expected = logits(1)
    monkeypatch.setattr(placement, "SMALL_MODEL", -1)
    monkeypatch.setattr(placement, "room", lambda: room)
    assert np.array_equal(logits(64), expected)


def machine(root, cpus, distances, **files):
    files[f"{system.NODES}/online"] = f"0-{len(cpus) - 1}"
    for number, (own, row) in enumerate(zip(cpus, distances, strict=True)):
        files |= {
            f"{system.NODES}/node{number}/{k}": v for k, v in (("cpulist", own), ("distance", row))
        }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


TWO_SOCKETS = ["0-15", "16-31"], ["10 21", "21 10"]
TWO_HALVES = ["0-15", "16-31"], ["10 12", "12 10"]
FOUR_HALVES = (
    ["0-7", "8-15", "16-23", "24-31"],
    ["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"],
)
ONE_WITHOUT_CORES = ["0-31", ""], ["10 24", "24 10"]
MAPS = Path("/proc/self/numa_maps")
QUOTA = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "2400000 100000"}


@pytest.fixture
def allow(monkeypatch):
    monkeypatch.setattr(numa, "_claims", {})
    yield lambda cpus: monkeypatch.setattr(system, "allowed_cpus", lambda: set(cpus))
    numa._forget()


@linux_only
@pytest.mark.parametrize(
    ("nodes", "files", "cpus", "default", "home", "spans"),
    [
        (TWO_SOCKETS, {}, range(32), 16, range(16), False),
        (FOUR_HALVES, {}, range(32), 16, range(16), False),
        (TWO_HALVES, {}, range(32), 32, None, False),
        (ONE_WITHOUT_CORES, {}, range(32), 32, None, False),
        (TWO_SOCKETS, {}, range(8, 32), 24, None, True),
        (TWO_SOCKETS, {}, range(16, 32), 16, None, False),
        (TWO_SOCKETS, QUOTA, range(32), 24, None, True),
    ],
)
def test_the_default_is_one_socket_unless_someone_else_has_chosen(
    tmp_path, allow, nodes, files, cpus, default, home, spans
):
    root = machine(tmp_path, *nodes, **files)
    allow(cpus)
    assert system.default_threads(root) == default
    assert getattr(numa.home(default, root), "cpus", None) == (home and set(home))
    assert numa.spans_nodes(default, root) == spans


@linux_only
def test_more_threads_than_a_node_has_run_anywhere(tmp_path, allow):
    root = machine(tmp_path, *TWO_SOCKETS)
    allow(range(32))
    assert numa.home(17, root) is None and numa.spans_nodes(17, root)


@linux_only
def test_a_node_is_claimed_once(tmp_path, allow):
    root = machine(tmp_path, *TWO_SOCKETS)
    allow(range(32))
    homes = [numa.home(threads, root) for threads in (16, 12, 8, 16)]
    assert [node and min(node.cpus) for node in homes] == [0, 16, None, 0]


@linux_only
@pytest.mark.skipif(len(system.allowed_cpus()) < 2, reason="needs two cores")
def test_workers_start_on_their_node_and_the_caller_stays(tmp_path, allow):
    real = os.sched_getaffinity(0)
    root = machine(tmp_path, [f"{min(real)},5000", "5001,5002"], TWO_SOCKETS[1])
    allow({min(real), 5000, 5001, 5002})
    masks = []

    def tasks():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    def engine():
        numa.move_home(2, root)
        before, pool = tasks(), lib.np_pool_create(2)
        masks.extend(os.sched_getaffinity(t) for t in tasks() - before)
        lib.np_pool_destroy(pool)

    thread = threading.Thread(target=engine)
    thread.start()
    thread.join()
    assert masks == [{min(real)}] and os.sched_getaffinity(0) == real


@pytest.mark.skipif(not MAPS.exists(), reason="needs NUMA")
def test_memory_can_be_interleaved():
    block = memory.allocate(1 << 20, "a test")
    if not lib.np_interleave(block, 1 << 20):
        pytest.skip("the system refuses, or the process has a policy")
    assert f"{int(ffi.cast('uintptr_t', block)):x} interleave" in MAPS.read_text()
