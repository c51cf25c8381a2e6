"""Run one step of a program: one call into C, unless it is long or has numpy ops."""

import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nopal.engine.cache import Cache
from nopal.engine.memory import allocate
from nopal.engine.native import ffi, floats, lib
from nopal.engine.program import Program
from nopal.engine.threads import Pool, turns
from nopal.engine.weights import Weights
from nopal.errors import CancelledError, NopalError
from nopal.graph import values
from nopal.graph.interpreter import call_custom
from nopal.graph.values import Floats, Value

SLICE_SECONDS = 0.25  # how long C runs before Python may see a signal or a cancellation


@dataclass(slots=True)
class Step:
    """A batch of checked ids. `results` has an array for each output, for the last tokens."""

    ids: Sequence[int]
    position: int
    length: int
    results: Sequence[Floats]
    finite: bool = True


class Runner:
    """Owns a model's memory and threads. Steps from any thread take turns on them."""

    def __init__(self, weights: Weights, threads: int) -> None:
        self.weights = weights
        self.pool = Pool(threads)
        self.closed = False
        self._workspace: Any = None
        self._capacity = 0
        self._fitted: tuple[object, ...] = ()
        self._caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()

    def new_cache(self, program: Program) -> Cache:
        self.check(None)
        cache = Cache(program.page_bytes)
        self._caches[id(cache)] = cache
        return cache

    def check(self, cancel: threading.Event | None) -> None:
        if self.closed:
            raise NopalError("the model is closed")
        if cancel is not None and cancel.is_set():
            raise CancelledError("the call was cancelled")

    def run(
        self, program: Program, cache: Cache, step: Step, cancel: threading.Event | None
    ) -> None:
        check, work = partial(self.check, cancel), partial(self._run, program, cache, step, cancel)
        try:
            turns.run(self, self.pool.threads, check, work)
        finally:
            if self.closed:
                self.close()

    def close(self) -> None:
        """Stop any step in progress, then free everything."""
        self.closed = True
        if not turns.held_here(self):  # or else this thread's step closes it on its way out
            turns.run(self, 0, lambda: None, self._free)

    def _free(self) -> None:
        self.pool.close()
        self.weights.close()
        self._workspace = None
        for reference in self._caches.valuerefs():
            if (cache := reference()) is not None:
                cache.shrink(0)

    def _run(
        self, program: Program, cache: Cache, step: Step, cancel: threading.Event | None
    ) -> None:
        tokens, wanted = len(step.ids), len(step.results[0])
        pages, ids = cache.grow(step.position + tokens), ffi.new("int32_t[]", step.ids)
        c = ffi.new("np_step *", [ids, tokens, wanted, step.position, step.length, pages.table])
        c.workspace = self._fit(program, c)
        pool, index = self.pool.handle(), 0
        while (index := lib.np_run(program.c, c, pool, index, SLICE_SECONDS)) < len(program.stages):
            self.check(cancel)
            op = program.stages[index].op
            if isinstance(op, values.Custom) and not op.address:
                _run_in_numpy(program, c, index, op)
                index += 1
        for value, result in zip(program.outputs, step.results, strict=True) if wanted else ():
            row = lib.np_row(program.c, c, program.slots[value], tokens - wanted)
            if not lib.np_copy_finite(program.c.kernels, row, floats(result), result.size):
                step.finite = False

    def _fit(self, program: Program, c: Any) -> Any:
        """A workspace for the step. Its size changes only with what is in `shape`."""
        shape = (program, c.tokens, c.wanted, (c.position + c.tokens - 1) // lib.NP_SPAN)
        if shape != self._fitted:
            size = lib.np_workspace_bytes(program.c, c, self.pool.threads)
            if size > self._capacity:
                self._workspace, self._capacity, self._fitted = None, 0, ()
                self._workspace, self._capacity = allocate(size, "the working memory"), size
            self._fitted = shape
        return self._workspace


def _run_in_numpy(program: Program, c: Any, index: int, op: values.Custom) -> None:
    count = c.wanted if program.stages[index].tail else c.tokens

    def rows(value: Value) -> Floats:
        start = lib.np_row(program.c, c, program.slots[value], c.tokens - count)
        data = ffi.buffer(start, 4 * count * value.width)
        return np.frombuffer(data, np.float32).reshape(count, value.width)

    if count:
        began = time.perf_counter()
        # Only copies are passed on: a traceback that kept a view would outlive the workspace.
        result = call_custom(op, [rows(value).copy() for value in op.inputs])
        rows(op)[:] = result
        if program.c.seconds:
            program.c.seconds[index] += time.perf_counter() - began
