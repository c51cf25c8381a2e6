"""A model's weights: its vectors, and its matrices as panels in memory or still in the file.

A load waits for no matrix. Steps read what they miss, and packers fill the memory between steps.
"""

import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nopal import host
from nopal.engine import expansion, memory, numa, placement
from nopal.engine.panels import Panels
from nopal.engine.placement import packed_bytes as packed_bytes
from nopal.errors import ModelError, NopalError, OutOfMemoryError
from nopal.files import Tensor
from nopal.graph.values import Floats, Value

_MOST_PACKERS = 8
_GRANTS = (
    8  # the steps over which experts get their memory, so that one prompt does not take it all
)

_loaded: list[weakref.ref["Weights"]] = []


class Weights:
    """Holds every tensor that the values use.

    `nbytes` is the most memory that the matrices will take, and `from_disk` is how many more bytes
    of them there is no room for.
    """

    def __init__(self, graph: Iterable[Value]) -> None:
        graph = list(graph)
        self.vectors: dict[Tensor, Floats] = {t: t.array() for v in graph for t in v.vectors}
        self._uses = placement.uses_of(graph)
        self.numbers = {tensor: number for number, tensor in enumerate(self._uses)}
        self._plan = plan = placement.place(self._uses, placement.room())
        self._spare = plan.spare
        self.nbytes = sum(map(packed_bytes, plan.held)) + plan.spare
        self.from_disk = plan.from_disk
        self._steps = 0
        self._checksum: int | None = None
        self._packers: list[threading.Thread] = []
        self._panels: Panels | None = Panels(dict.fromkeys([*plan.held, *self._uses]))
        self._panels.hold([(tensor, None) for tensor in plan.held])
        _register(self)

    def matrix(self, tensor: Tensor) -> dict[str, Any]:
        """The fields of an np_matrix that describe its weights."""
        weight = self._open().weights[tensor]
        fields = {"type": weight.type, "rows": weight.rows, "number": self.numbers[tensor]}
        return fields | {"weight": weight}

    @contextmanager
    def reading(self, threads: int) -> Iterator[None]:
        """Start to fill the memory on other threads, which go on after the block."""
        panels = self._open()
        try:
            if self.nbytes > placement.SMALL_MODEL:
                if numa.spans_nodes(threads):
                    panels.interleave()
                self._start_packers(threads)
            yield
            with _short_of_memory():
                for tensor in self._plan.held:
                    if not placement.is_in_file(tensor):
                        expansion.pack(tensor, panels.weights[tensor].places)
                        panels.count_as_packed(tensor)
                if not self._packers:  # the model is small, or no thread would start
                    panels.pack()
            panels.check()
        except BaseException:
            self.close()
            raise
        expansion.warn(self._uses)

    def after_step(self) -> None:
        """Call this before anything that a step has computed is used or published.

        Raises ModelError if the step, or a packer before it, may have read other weights.
        """
        panels = self._open()
        panels.check()
        # Only now, since new memory is slow to touch and the first token should not wait for that.
        panels.keep_from_now_on()
        self._steps += 1
        if self._spare:
            self._hold_experts(panels)

    @property
    def filling(self) -> bool:
        """Whether the next step is one of the two slow ones that read most of the matrices."""
        return self._steps < 2 and self._open().unfilled() > 0

    def finish(self) -> None:
        """Wait until all that has been given memory is in it."""
        if (panels := self._panels) is not None and panels.unfilled():
            panels.pack()
            self._stop_packers(panels)
            panels.check(clear=False)  # a failure may be that of a step, which must hear of it

    def checksum(self) -> int:
        """Of the panels and the vectors, wherever they lie."""
        if self._checksum is None:
            panels, checksum = self._open(), 0
            for tensor, use in self._uses.items():
                if placement.is_large_table(tensor, use):  # reading it all could take minutes
                    stamp = tensor._shard.size, tensor._shard.modified
                    checksum = zlib.crc32(repr(stamp).encode(), checksum)
                    continue
                for piece in panels.contents(tensor):
                    checksum = zlib.crc32(piece, checksum)
                checksum = zlib.crc32(bytes(-packed_bytes(tensor) % 64), checksum)
            for vector in self.vectors.values():
                checksum = zlib.crc32(vector.data, checksum)
            panels.check()
            self._checksum = checksum
        return self._checksum

    def close(self) -> None:
        """After the last step. The memory and the files go with the last thread that uses them."""
        panels, self._panels = self._panels, None
        if panels is not None:
            self._stop_packers(panels)

    def _open(self) -> Panels:
        if (panels := self._panels) is None:
            raise NopalError("the model is closed")
        return panels

    def _start_packers(self, threads: int) -> None:
        panels = self._open()
        self._stopper = panels.stopper()  # so that a model that is dropped is not read to its end
        with suppress(RuntimeError):  # the system has no more threads
            for _ in range(min(max(1, threads - 1), _MOST_PACKERS)):
                packer = threading.Thread(None, _pack, "nopal-load", [panels, threads], daemon=True)
                packer.start()
                self._packers.append(packer)

    def _stop_packers(self, panels: Panels) -> None:
        panels.stop_packers()
        for packer in self._packers:
            packer.join()

    def _hold_experts(self, panels: Panels) -> None:
        """Give memory to the experts that the most tokens have had to read."""
        grant = min(self._spare, self._plan.spare // _GRANTS)
        chosen, size = [], 0
        for tensor, matrix in panels.most_read(self._plan.experts):
            if size + (each := packed_bytes(tensor) // tensor.shape[0]) > self._spare:
                self._spare = size
                break
            chosen.append((tensor, matrix))
            if (size := size + each) >= grant:
                break
        self._spare -= size
        try:
            if chosen:
                panels.hold(chosen)
        except OutOfMemoryError:  # others have taken it since the load, and the file still serves
            self._spare = 0


def _pack(panels: Panels, threads: int) -> None:
    numa.move_home(threads)
    # A step would meet the same trouble, and it has someone to tell.
    with suppress(ModelError, MemoryError, OutOfMemoryError):
        panels.pack(in_background=True)
        panels.check(clear=False)


@contextmanager
def _short_of_memory() -> Iterator[None]:
    try:
        yield
    except NopalError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"out of memory while reading the weights: {error}") from error


def _register(weights: Weights) -> None:
    for dead in [each for each in _loaded[:] if each() is None]:
        with suppress(ValueError):
            _loaded.remove(dead)
    _loaded.append(weakref.ref(weights))


def _living() -> list[Weights]:
    return [weights for each in _loaded[:] if (weights := each()) is not None]


def _unfilled() -> int:
    return sum(panels.unfilled() for each in _living() if (panels := each._panels) is not None)


def _before_fork() -> None:
    """Children share only what is packed already. Each would make its own copy of the rest."""
    for weights in _living():
        with suppress(NopalError, MemoryError):
            weights.finish()


def _in_child() -> None:
    for weights in _living():
        weights._packers = []
        if weights._panels is not None:
            weights._panels.forget_other_threads()


memory.promises.append(_unfilled)
host.at_fork(before=_before_fork, after_in_child=_in_child)
