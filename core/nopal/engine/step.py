"""One step: segments of several sequences, which share one read of the weights."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nopal.engine.job import Job
from nopal.engine.native import ffi, floats, lib
from nopal.engine.threads import Workers
from nopal.graph import values
from nopal.graph.interpreter import call_custom
from nopal.graph.values import Floats

SLICE_SECONDS = 0.25  # how long C runs before Python may see a signal or a cancellation


@dataclass(eq=False, slots=True)
class Segment:
    """The next `count` tokens of a job's sequence, and then its drafts."""

    job: Job
    count: int
    wanted: int  # of all those, how many of the last need their rows
    drafts: list[int] = field(default_factory=list)
    first_wanted: int = 0


class Step:
    """It can be left between two slices, and any thread can go on with it."""

    def __init__(self, segments: list[Segment], workers: Workers, profiling: bool) -> None:
        self.segments = segments
        self.program = program = segments[0].job.sequence.program
        self.seconds = 0.0
        self._workers = workers
        ids: list[int] = []
        fields, wanted, rank = [], 0, 0
        for segment in segments:
            sequence, first = segment.job.sequence, len(ids)
            ids += sequence.tokens[sequence.cached : sequence.cached + segment.count]
            ids += segment.drafts
            rows = {"first": first, "count": len(ids) - first, "first_wanted": wanted}
            fields.append(sequence.segment() | rows | {"wanted": segment.wanted})
            segment.first_wanted, wanted = wanted, wanted + segment.wanted
            rank = max(rank, sequence.lora.rank if sequence.lora else 0)
        self.tokens, self.wanted = len(ids), wanted
        self._trial = self.tokens == wanted and program.reader.try_next(wanted)
        timed = self._trial or profiling
        self.stage_seconds = ffi.new("double[]", len(program.stages)) if timed else ffi.NULL
        arrays = {"ids": ffi.new("int32_t[]", ids), "segments": ffi.new("np_segment[]", fields)}
        counts = {
            "segment_count": len(segments),
            "tokens": len(ids),
            "wanted": wanted,
            "rank": rank,
        }
        self._arrays = arrays
        self._c = ffi.new("np_step *", arrays | counts | {"seconds": self.stage_seconds})

    def find_room(self, workspace: Callable[[int], Floats]) -> None:
        size = lib.np_workspace_bytes(self.program.c, self._c, self._workers.threads)
        self._floats = workspace(size)
        self._c.workspace = ffi.cast("uint8_t *", floats(self._floats))

    def run_slice(self) -> bool:
        """Return whether the step is finished."""
        program, c, start = self.program, self._c, time.perf_counter()
        if c.next < len(program.stages):
            op = program.stages[c.next].op
            if isinstance(op, values.Custom) and not op.address:
                self._run_in_numpy(op)
        lib.np_run(program.c, c, self._workers.handle(), SLICE_SECONDS)
        self.seconds += time.perf_counter() - start
        finished = bool(c.next == len(program.stages))
        if finished and self._trial:
            self._trial = False
            program.reader.record(self.tokens, list(self.stage_seconds))
        return finished

    def rows(self, segment: Segment) -> list[Floats]:
        """Each output's wanted rows, as views that the next step overwrites."""
        first, end = segment.first_wanted, segment.first_wanted + segment.wanted
        return [self._view(slot)[first:end] for slot in self.program.results]

    def is_finite(self, rows: list[Floats]) -> bool:
        return all(lib.np_all_finite(self.program.c.kernels, floats(r), r.size) for r in rows)

    def _view(self, slot: Any) -> Floats:
        start = lib.np_slot_start(self.program.c, self._c, slot)
        count = self.wanted if slot.wanted else self.tokens
        return self._floats[start : start + count * slot.width].reshape(count, slot.width)

    def _run_in_numpy(self, op: values.Custom) -> None:
        slots, index, began = self.program.slots, self._c.next, time.perf_counter()
        if len(out := self._view(slots[op])):
            sources = self.program.stages[index].inputs
            out[:] = call_custom(op, [np.array(self._view(slots[x])) for x in sources if x])
        if self.stage_seconds:
            self.stage_seconds[index] += time.perf_counter() - began
        self._c.next = index + 1
