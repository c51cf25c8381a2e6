"""How many cores and how much memory this process may use."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import NamedTuple

from nopal import host

ROOT = Path("/")
BIG_CORE = 0.65  # of the fastest core's capacity
FAR_NODE = 20  # the firmware's distance to another socket, where a node's own is 10
NODES = "sys/devices/system/node"


class Node(NamedTuple):
    """A NUMA node, with those that are parts of the same socket."""

    folder: Path
    cpus: frozenset[int]
    cores: int


def allowed_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    else:
        return set(range(os.cpu_count() or 1))


def default_threads(root: Path = ROOT, cpus: Set[int] | None = None) -> int:
    """The big physical cores in the affinity mask, or in one node, that the quota pays for."""
    cpus = allowed_cpus() if cpus is None else cpus
    big = max((node.cores for node in free_nodes(root, cpus)), default=0) or _big_cores(root, cpus)
    return max(1, min([big, *_quotas(root)]))


def numa_nodes(root: Path = ROOT) -> list[Node]:
    """Those that have cores, if there are several."""
    numbers = sorted(_cpu_list(root / NODES / "online"))
    cpus = {n: _cpu_list(root / NODES / f"node{n}/cpulist") for n in numbers}
    groups: dict[Path, frozenset[int]] = {}
    for number in (n for n in numbers if cpus[n]):
        distances = dict(
            zip(numbers, _numbers(root / NODES / f"node{number}/distance"), strict=False)
        )
        near = [n for n in numbers if n == number or distances.get(n, FAR_NODE) < FAR_NODE]
        if not any(cpus[number] <= group for group in groups.values()):
            groups[root / NODES / f"node{number}"] = frozenset().union(*(cpus[n] for n in near))
    if len(groups) < 2:
        return []
    return [Node(folder, group, _big_cores(root, group)) for folder, group in groups.items()]


def free_nodes(root: Path = ROOT, cpus: Set[int] | None = None) -> list[Node]:
    """The nodes to choose among. An affinity mask or a quota means that someone else chooses."""
    nodes, cpus = numa_nodes(root), allowed_cpus() if cpus is None else cpus
    cores = sum(node.cores for node in nodes)
    limited = any(not node.cpus <= cpus for node in nodes) or any(q < cores for q in _quotas(root))
    return [] if limited else nodes


def available_memory(root: Path = ROOT) -> int | None:
    """Bytes that can be touched without waking the OOM killer, if the system says."""
    if sys.platform == "darwin" and root == ROOT:
        return apple_memory(_sysctl)
    if root == ROOT and (told := host.free_memory()) is not None:
        return told
    free = [1024 * kb for kb in _field(root / "proc/meminfo", "MemAvailable:")]
    for folder in _cgroups(root, "memory"):
        for limit, used, files in (
            ("memory.max", "memory.current", ("active_file", "inactive_file")),
            (
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                ("total_active_file", "total_inactive_file"),
            ),
        ):
            if (most := _numbers(folder / limit)) and (now := _numbers(folder / used)):
                reclaimable = sum(sum(_field(folder / "memory.stat", name)) for name in files)
                free.append(max(0, most[0] - now[0] + reclaimable))
    return min(free, default=None)


def allocatable_memory(root: Path = ROOT) -> int | None:
    """Bytes that `ulimit -d` and `ulimit -v` leave, whether or not they are touched."""
    limits = _text(root / "proc/self/limits")
    left = [
        max(0, int(most) - 1024 * used)
        for limit, field in (("data size", "VmData:"), ("address space", "VmSize:"))
        for most in re.findall(rf"Max {limit} +(\d+)", limits)
        for used in _field(root / "proc/self/status", field)
    ]
    return min(left, default=None)


def apple_cores(sysctl: Callable[[str], int]) -> int:
    """Every level of cores but the efficient one. macOS 11 has no levels, and runs only on M1s."""
    levels = [f"hw.perflevel{level}" for level in range(sysctl("hw.nperflevels"))]
    if not levels:
        return sysctl("hw.physicalcpu") // (2 if sysctl("hw.optional.arm64") else 1)
    efficient = int.from_bytes(b"Efficiency", "little")
    fast = [level for level in levels if sysctl(f"{level}.name") != efficient]
    return sum(sysctl(f"{level}.physicalcpu") for level in fast or levels)


def apple_memory(sysctl: Callable[[str], int]) -> int | None:
    """The share of memory that the kernel counts as free when it decides what to kill."""
    return sysctl("hw.memsize") * sysctl("kern.memorystatus_level") // 100 or None


def _sysctl(name: str) -> int:
    """The value's bytes as a number, which for a missing key is 0."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, None)
    return int.from_bytes(value.raw, "little")


def _big_cores(root: Path, cpus: Set[int]) -> int:
    if sys.platform == "darwin" and root == ROOT:
        return apple_cores(_sysctl) or len(cpus)
    if root == ROOT and (told := host.cores()):
        return told
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    if not (big := cpus & _cpu_list(root / "sys/devices/cpu_core/cpus")):  # Intel's hybrids
        capacity = {c: max(_numbers(f / "cpu_capacity"), default=1024) for c, f in folders.items()}
        big = {cpu for cpu in cpus if capacity[cpu] >= BIG_CORE * max(capacity.values())}
    return len({min({c, *_cpu_list(folders[c] / "topology/thread_siblings_list")}) for c in big})


def _quotas(root: Path) -> Iterator[int]:
    for folder in _cgroups(root, "cpu"):
        pair = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(pair) == 2 and pair[1]:  # with no quota, the first is "max" or -1
            yield pair[0] // pair[1]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in either version of cgroups."""
    for controllers, path in re.findall(r"\d+:(.*?):(.*)", _text(root / "proc/self/cgroup")):
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _field(path: Path, name: str) -> list[int]:
    lines = (line.split() for line in _text(path).splitlines())
    return [int(words[1]) for words in lines if words[:1] == [name]]


def _cpu_list(path: Path) -> set[int]:
    ranges = (part.split("-") for part in _text(path).replace(",", " ").split())
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
