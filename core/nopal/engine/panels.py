"""The np_weight of each of a model's matrices, with the memory and the files that they point to."""

import os
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from nopal import host
from nopal.engine import memory
from nopal.engine.native import ffi, lib
from nopal.engine.placement import is_in_file, kernel_type, packed_bytes, panel_bytes, panel_count
from nopal.errors import ModelError
from nopal.files import Tensor
from nopal.files.shard import Shard

_PIECE = 256 << 10  # bytes that are copied out at a time


class Panels:
    """Packers take the tensors in the order given. Whoever works on it holds a reference."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        shards = dict.fromkeys(tensor._shard for tensor in tensors if is_in_file(tensor))
        self._files: dict[Shard, Shard] = {shard: shard.duplicate() for shard in shards}
        self._loading = ffi.new("np_loading *")
        self._shared = {
            name: ffi.addressof(self._loading, name) for name, _ in ffi.typeof("np_loading").fields
        }
        self._array = ffi.new("np_weight[]", len(tensors))
        self.weights = {tensor: self._array + number for number, tensor in enumerate(tensors)}
        self._blocks: list[tuple[Any, int]] = []
        self._given = 0  # bytes that C is to fill
        self._checked = 0  # reads
        self._interleaved = False
        matrices = [prod(tensor.shape[:-2]) for tensor in tensors]
        self._starts = np.cumsum([0, *matrices])
        self._uses = np.zeros(sum(matrices), np.int64)
        self._places = np.zeros(sum(matrices), np.uintp)
        self._states = np.zeros(sum(map(panel_count, tensors)), np.uint8)
        uses = ffi.from_buffer("int64_t[]", self._uses)
        places = ffi.from_buffer("uint8_t *[]", self._places)
        states = ffi.from_buffer("uint8_t[]", self._states)
        for tensor, count in zip(tensors, matrices, strict=True):
            self.weights[tensor][0] = {
                "loading": self._loading,
                "file": host.file_for_c(self._files[tensor._shard].descriptor)
                if is_in_file(tensor)
                else -1,
                "type": kernel_type(tensor),
                "matrices": count,
                "rows": tensor.shape[-2],
                "columns": tensor.shape[-1],
                "offset": tensor._offset,
                "row_bytes": tensor.nbytes // prod(tensor.shape[:-1]),
                "panel_bytes": panel_bytes(tensor),
                "missing": panel_count(tensor),
                "places": places,
                "uses": uses,
                "states": states,
            }
            uses, places, states = uses + count, places + count, states + panel_count(tensor)
        self._scratch = max(map(lib.np_weight_scratch, self.weights.values()), default=0)

    def hold(self, parts: Sequence[tuple[Tensor, int | None]]) -> None:
        """Give memory to these matrices of stacks or, for None, to whole tensors. Between steps."""
        sizes = [packed_bytes(t) // (1 if matrix is None else t.shape[0]) for t, matrix in parts]
        spans = [-(-size // 64) * 64 for size in sizes]
        memory.require(sum(spans), purpose := "holding the weights")
        block = memory.allocate(sum(spans), purpose)
        self._blocks.append((block, sum(spans)))
        if self._interleaved:
            lib.np_interleave(block, sum(spans))
        for (tensor, matrix), size, span in zip(parts, sizes, spans, strict=True):
            weight = self.weights[tensor]
            numbers = range(weight.matrices) if matrix is None else [matrix]
            for turn, number in enumerate(numbers):
                weight.places[number] = block + turn * (size // len(numbers))
            self._given += size if is_in_file(tensor) else 0
            block += span

    def interleave(self) -> None:
        """Spread the memory over the NUMA nodes, before any of it is filled."""
        self._interleaved = True
        for block in self._blocks:
            lib.np_interleave(*block)

    def unfilled(self) -> int:
        return self._given - int(lib.np_get(self._shared["packed"]))

    def pack(self, *, in_background: bool = False) -> None:
        scratch = memory.allocate(self._scratch, "reading the weights")
        if self.weights:
            lib.np_pack_weights(self._array, len(self._array), in_background, scratch)

    def count_as_packed(self, tensor: Tensor) -> None:
        lib.np_swap(ffi.addressof(self.weights[tensor], "missing"), 0)

    def keep_from_now_on(self) -> None:
        lib.np_swap(self._shared["keeping"], 1)

    def stop_packers(self) -> None:
        lib.np_stop_packers(self._loading)

    def stopper(self) -> Any:
        """An object whose end stops the packers."""
        return ffi.gc(self._loading, lib.np_stop_packers)

    def check(self, *, clear: bool = True) -> None:
        """Raise if a read has failed, or a file has changed before the latest read.

        With `clear`, a failed read is reported once, and then tried again when it is needed.
        """
        if (reads := lib.np_get(self._shared["reads"])) == self._checked:
            return
        for file in self._files.values():
            file.check()
        failure = self._shared["error"]
        if error := lib.np_swap(failure, 0) if clear else lib.np_get(failure):
            cause = "it is cut short" if error == lib.NP_CUT_SHORT else os.strerror(error)
            raise ModelError(f"cannot read the weights in {next(iter(self._files)).path}: {cause}")
        self._checked = reads

    def most_read(self, stacks: Iterable[Tensor]) -> Iterator[tuple[Tensor, int]]:
        """Their matrices that have been read and have no place, the most used first."""
        wanted, tensors = set(stacks), list(self.weights)
        found = np.flatnonzero((self._uses > 0) & (self._places == 0))
        for index in found[np.argsort(-self._uses[found], kind="stable")]:
            number = int(self._starts.searchsorted(index, "right")) - 1
            if tensors[number] in wanted:
                yield tensors[number], int(index - self._starts[number])

    def contents(self, tensor: Tensor) -> Iterator[Any]:
        """Its panels' bytes in pieces, each of which overwrites the one before."""
        size, total = panel_bytes(tensor), panel_count(tensor)
        step, purpose = max(1, _PIECE // size), "reading the weights"
        scratch, out = (memory.allocate(n, purpose) for n in (self._scratch, step * size))
        for first in range(0, total, step):
            count = min(step, total - first)
            lib.np_copy_panels(self.weights[tensor], first, count, out, scratch)
            yield ffi.buffer(out, count * size)

    def forget_other_threads(self) -> None:
        """In a forked child, where nobody will finish the panels that they had begun."""
        if self.unfilled():
            self._states[self._states == lib.NP_PACKING] = lib.NP_ABSENT
