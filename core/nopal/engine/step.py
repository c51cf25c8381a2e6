"""One step: segments of several sequences, which share one read of the weights."""

from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from nopal.engine.job import Job
from nopal.engine.lowering import Fused
from nopal.engine.memory import allocate, as_array
from nopal.engine.native import ffi, lib
from nopal.engine.pages import PagePool
from nopal.engine.program import Program
from nopal.engine.threads import Workers
from nopal.graph import values
from nopal.graph.interpreter import call_custom
from nopal.graph.values import Floats

SLICE_SECONDS = 0.25  # how long C runs before the engine looks for cancellations


class Segment:
    """The next `count` tokens of a job's sequence, and then its drafts."""

    __slots__ = ("count", "drawn", "first_wanted", "job", "step", "wanted")
    step: "Step"
    first_wanted: int  # among the step's wanted rows
    drawn: list[int]  # what np_sample gave for each of its wanted rows

    def __init__(self, job: Job, count: int, wanted: int) -> None:
        self.job, self.count = job, count
        self.wanted = wanted  # of all those, how many of the last need their rows

    def rows(self) -> list[Floats]:
        """Each output's wanted rows."""
        step, first = self.step, self.first_wanted
        return [step.view(slot)[first : first + self.wanted] for slot in step.program.results]


class Step:
    """The structs and the working memory, which each step fills again."""

    program: Program

    def __init__(self, pool: PagePool, workers: Workers) -> None:
        self.profile: defaultdict[Fused, float] | None = None  # seconds, by stage
        self._pool, self._workers = pool, workers
        self._c = ffi.new("np_step *")
        self._capacity = 0
        self._workspace: Floats = np.empty(0, np.float32)

    def prepare(self, segments: list[Segment]) -> None:
        c, ids = self._c, list[int]()
        if (most := max([len(segments), sum([s.wanted for s in segments])])) > self._capacity:
            self._capacity = most
            c.segments = self._segments = ffi.new("np_segment[]", most)
            self._samplers, self._drawn = (
                ffi.new("np_sampler *[]", most),
                ffi.new("int32_t[]", most),
            )
        wanted = rank = 0
        for number, segment in enumerate(segments):
            sequence, fields = segment.job.sequence, self._segments[number]
            tokens = sequence.tokens[sequence.cached : sequence.cached + segment.count]
            fields.first, fields.count = len(ids), len(tokens := tokens + sequence.drafts)
            fields.first_wanted, fields.wanted = wanted, segment.wanted
            sequence.fill(fields)
            self._samplers[number] = segment.job.sampler
            segment.step, segment.first_wanted = self, wanted
            ids += tokens
            wanted += segment.wanted
            rank = max(rank, sequence.lora.rank) if sequence.lora else rank
        c.ids = self._ids = ffi.new("int32_t[]", ids)
        c.segment_count, c.tokens, c.wanted, c.rank, c.next = number + 1, len(ids), wanted, rank, 0
        self.program, self.tokens, self.wanted = sequence.program, len(ids), wanted
        size = lib.np_workspace_bytes(self.program.c, c, self._workers.threads)
        if size > self._workspace.nbytes:
            self.free()
            self._pool.reserve(size, purpose := "the working memory", paged=False)
            self._workspace = as_array(allocate(size, purpose), size).view(np.float32)
            c.workspace = ffi.cast("uint8_t *", self._workspace.ctypes.data)

    def run(self, segments: list[Segment], stopped: Callable[[], bool]) -> bool:
        """Return whether it ran to the end."""
        program, c, start = self.program, self._c, perf_counter()
        self.typical = self.tokens == self.wanted and not program._weights.filling
        trial = self.typical and program.reader.try_next(self.tokens)
        timed = trial or self.profile is not None
        c.seconds = seconds = ffi.new("double[]", len(program.stages)) if timed else ffi.NULL
        while not self.run_slice():
            if stopped():
                return False
            if isinstance(op := program.stages[c.next].op, values.Custom) and not op.address:
                self._run_in_numpy(op)
        self.seconds = perf_counter() - start
        program._weights.after_step()
        if trial:
            program.reader.record(self.tokens, list(seconds))
        if self.profile is not None:
            for stage, spent in zip(program.stages, seconds, strict=False):
                self.profile[stage] += spent
        drawn = ffi.unpack(self._drawn, self.wanted)
        for segment in segments:
            segment.drawn = drawn[segment.first_wanted : segment.first_wanted + segment.wanted]
        return True

    def run_slice(self) -> bool:
        program, c = self.program, self._c
        with self._workers as pool:
            lib.np_run(program.c, c, pool, SLICE_SECONDS)
            if finished := bool(c.next == len(program.stages)):
                lib.np_sample(program.c, c, pool, program.results[0], self._samplers, self._drawn)
        return finished

    def view(self, slot: Any) -> Floats:
        start = lib.np_slot_start(self.program.c, self._c, slot)
        count = self.wanted if slot.wanted else self.tokens
        return self._workspace[start : start + count * slot.width].reshape(count, slot.width)

    def free(self) -> None:
        self._workspace = np.empty(0, np.float32)

    def _run_in_numpy(self, op: values.Custom) -> None:
        slots, c, began = self.program.slots, self._c, perf_counter()
        if len(out := self.view(slots[op])):
            sources = self.program.stages[c.next].inputs
            out[:] = call_custom(op, [np.array(self.view(slots[x])) for x in sources if x])
        if c.seconds:
            c.seconds[c.next] += perf_counter() - began
        c.next += 1
