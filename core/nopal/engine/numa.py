"""Keep a model's threads on one NUMA node, where the memory that they touch then lies.

A process claims its node with a lock on the node's folder in /sys, so that two never crowd one node
while another is idle. One that finds none free leaves its threads to the system.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nopal import host
from nopal.engine import system

if sys.platform == "linux":
    import fcntl


class _Claim(NamedTuple):
    node: system.Node
    descriptor: int


_claims: dict[int, _Claim | None] = {}  # by the number of threads, as models share their workers


def home(threads: int, root: Path = system.ROOT) -> system.Node | None:
    """The node for that many threads, if one holds them all. It stays the same for the process."""
    if threads not in _claims:
        claim = _claim(threads, root) if threads > 1 else None
        if _claims.setdefault(threads, claim) is not claim and claim:
            os.close(claim.descriptor)
    return claim.node if (claim := _claims[threads]) else None


def move_home(threads: int, root: Path = system.ROOT) -> None:
    """Bind the calling thread, which is one of Nopal's own, and so the threads that it starts."""
    if sys.platform == "linux" and (node := home(threads, root)):
        with suppress(OSError):
            if node.cpus <= system.allowed_cpus():  # or the user has set a mask since
                os.sched_setaffinity(0, node.cpus)


def spans_nodes(threads: int, root: Path = system.ROOT) -> bool:
    """Whether the threads cannot help but run on several nodes."""
    nodes, cpus = system.numa_nodes(root), system.allowed_cpus()
    used = [node.cores * len(node.cpus & cpus) // len(node.cpus) for node in nodes]
    return sum(map(bool, used)) > 1 and threads > max(used)


def _claim(threads: int, root: Path) -> _Claim | None:
    if sys.platform == "linux":
        for node in (node for node in system.free_nodes(root) if threads <= node.cores):
            with suppress(OSError):
                descriptor = os.open(node.folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    os.close(descriptor)
                else:
                    return _Claim(node, descriptor)
    return None


def _forget() -> None:
    """A forked child claims a node of its own."""
    for claim in filter(None, _claims.values()):
        os.close(claim.descriptor)
    _claims.clear()


host.at_fork(after_in_child=_forget)
