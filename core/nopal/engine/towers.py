"""Run image towers in slices between the steps, and keep their latest results."""

from collections import OrderedDict

import numpy as np

from nopal.engine.native import ffi
from nopal.engine.pages import PagePool
from nopal.engine.sequence import Scope
from nopal.engine.spans import TOKEN, Patches
from nopal.engine.step import Step
from nopal.engine.threads import Workers
from nopal.errors import ModelError
from nopal.graph.values import Floats

_KEPT_BYTES = 256 << 20


class Towers:
    """A prompt's last page is often computed again, and with it the end of an image."""

    _running: Patches | None
    _given: object  # what its step points to

    def __init__(self, pool: PagePool, workers: Workers) -> None:
        self._step, self._pool = Step(pool, workers), pool
        self._kept: OrderedDict[tuple[Scope, int], Floats] = OrderedDict()
        self.drop()

    def advance(self, patches: Patches, scope: Scope, seconds: float) -> None:
        """Work for about this long on giving the patches their rows."""
        if (key := (scope, patches.digest)) in self._kept:
            self._kept.move_to_end(key)
            patches.rows = self._kept[key]
            return
        running, self._running = self._running, None  # after a failure, nothing is under way
        if running is not patches:
            self._begin(patches)
        if not self._step.advance(seconds):
            self._running = patches
            return
        rows = self._step.results()[0].copy()
        if not np.isfinite(rows).all():
            raise ModelError("the image tower computed NaN or infinite values; it may be corrupt")
        patches.rows = rows
        if not scope.private:
            self._kept[key] = rows
        while sum(kept.nbytes for kept in self._kept.values()) > min(
            _KEPT_BYTES, self._pool.budget
        ):
            self._kept.popitem(last=False)

    def drop(self) -> None:
        """Give up the run that is under way, and its memory."""
        self._running = self._given = None
        self._step.free()

    def close(self) -> None:
        self.drop()
        self._kept.clear()

    def _begin(self, patches: Patches) -> None:
        rows, axes = patches.cut()
        tokens = np.zeros(len(rows), TOKEN)
        tokens["row"] = rows.ctypes.data + np.arange(len(rows)) * rows.strides[0]
        tokens["axes"], self._given = axes, (rows, tokens)
        given = ffi.from_buffer("np_token[]", tokens)
        ids = [0] * len(rows)
        self._step.prepare_alone(patches.program, ids, wanted=patches.count, tokens=given)
