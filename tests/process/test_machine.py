"""Cores and memory, read from an imitation of /proc and /sys."""

import pytest

from children import linux_only, python
from nopal.engine.system import apple_cores, apple_memory, available_memory, default_threads

V2 = {"proc/self/cgroup": "0::/pod/job\n"}
V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/job\n3:memory:/job\n"}
QUOTA = "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_"
CAPACITY = "sys/devices/system/cpu/cpu{}/cpu_capacity"
BIG_LITTLE = {CAPACITY.format(cpu): 1024 if cpu >= 4 else 446 for cpu in range(8)}
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
TWO_THREADS_EACH = {SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}


def fake(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "cpus", "expected"),
    [
        ({}, range(16), 16),
        ({}, (1, 5, 9), 3),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "250000 100000"}, range(16), 2),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "50000 100000"}, range(16), 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "max 100000"}, range(16), 16),
        (V1 | {QUOTA + "quota_us": 250000, QUOTA + "period_us": 100000}, range(16), 2),
        (V1 | {QUOTA + "quota_us": -1, QUOTA + "period_us": 100000}, range(16), 16),
        (TWO_THREADS_EACH, range(8), 4),
        (TWO_THREADS_EACH, (0, 4, 5), 2),
        (TWO_THREADS_EACH | {"sys/devices/cpu_core/cpus": "0,1,4,5"}, range(8), 2),
        (BIG_LITTLE, range(8), 4),
        (BIG_LITTLE, range(3), 3),
        ({"sys/devices/cpu_core/cpus": "0-3"}, range(8), 4),
        ({"sys/devices/cpu_core/cpus": "0-3"}, (6, 7), 2),
    ],
)
def test_default_threads(tmp_path, files, cpus, expected):
    assert default_threads(fake(tmp_path, files), set(cpus)) == expected


def mac(*levels, **keys):
    keys |= {"hw.nperflevels": len(levels)}
    for level, (name, cores) in enumerate(levels):
        keys[f"hw.perflevel{level}.name"] = int.from_bytes(name.encode(), "little")
        keys[f"hw.perflevel{level}.physicalcpu"] = cores
    return lambda key: keys.get(key, 0)


def test_a_macs_cores_and_memory():
    assert apple_cores(mac(("Performance", 8), ("Efficiency", 4))) == 8
    assert apple_cores(mac(("Super", 6), ("Performance", 12))) == 18
    assert apple_cores(mac(**{"hw.physicalcpu": 8, "hw.optional.arm64": 1})) == 4  # macOS 11
    assert apple_cores(mac(**{"hw.physicalcpu": 6})) == 6
    assert apple_memory(mac(**{"hw.memsize": 1600, "kern.memorystatus_level": 25})) == 400
    assert apple_memory(mac()) is None


@linux_only
def test_a_model_follows_the_real_affinity_mask(path):
    code = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        print(nopal.load(sys.argv[1]).threads)
    """
    assert python(code, path) == "1\n"


def test_available_memory_is_the_tightest_limit_plus_its_file_cache(tmp_path):
    assert available_memory(tmp_path) is None
    assert available_memory(fake(tmp_path, {"proc/meminfo": "MemAvailable: 8 kB"})) == 8192
    group = {"max": 5000, "current": 4000, "stat": "active_file 200\ninactive_file 30"}
    files = {f"sys/fs/cgroup/pod/memory.{name}": text for name, text in group.items()}
    assert available_memory(fake(tmp_path, V2 | files)) == 1230
