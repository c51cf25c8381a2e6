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
from nopal.engine.sequence import Sequence
from nopal.engine.threads import Workers
from nopal.graph import values
from nopal.graph.interpreter import call_custom
from nopal.graph.values import Floats

SLICE_SECONDS = 0.25  # how long C runs before the engine looks for cancellations
MOST_STEPS = 16  # that C takes in a row


class Segment:
    """The next `count` tokens of a job's sequence, and then its drafts."""

    __slots__ = ("count", "drawn", "first_wanted", "job", "step", "wanted")
    step: "Step"
    first_wanted: int  # among the step's wanted rows
    drawn: list[int]  # what np_sample gave for each of its wanted rows, or in each step

    def __init__(self, job: Job, count: int, wanted: int) -> None:
        self.job, self.count = job, count
        self.wanted = wanted  # of all those, how many of the last need their rows

    def rows(self, output: int = 0) -> Floats:
        """One output's wanted rows."""
        rows = self.step.view(self.step.program.results[output])
        return rows[self.first_wanted : self.first_wanted + self.wanted]


class Step:
    """The structs and the working memory, which each step fills again."""

    program: Program

    def __init__(self, pool: PagePool, workers: Workers) -> None:
        self.profile: defaultdict[Fused, float] | None = None  # seconds, by stage
        self._pool, self._workers = pool, workers
        self._c = ffi.new("np_step *")
        self._reserve(1)
        self.free()

    def prepare(self, segments: list[Segment]) -> None:
        if (most := max(len(segments), sum([s.wanted for s in segments]))) > len(self._segments):
            self._reserve(most)
        ids, wanted, rank = list[int](), 0, 0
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
        self._begin(sequence.program, ids, len(segments), wanted, rank)

    def prepare_alone(
        self, program: Program, ids: list[int], sequence: Sequence | None = None, **fields: Any
    ) -> None:
        """A step that is no job's. `fields` are those of its np_segment that it sets itself."""
        segment = self._segments[0]
        self._segments[0] = ffi.new("np_segment *", {"count": len(ids), "wanted": 1})[0]
        if sequence is not None:
            sequence.fill(segment)
        for name, value in fields.items():
            setattr(segment, name, value)
        self._begin(program, ids, 1, segment.wanted, 0)

    def run(self, segments: list[Segment], stopped: Callable[[], bool], steps: int = 1) -> int:
        """Run up to this many steps, each on the last one's tokens. Return how many ended."""
        program, c, start = self.program, self._c, perf_counter()
        self.typical = self.tokens == self.wanted and not program.weights.filling
        trial = self.typical and program.reader.try_next(self.tokens)
        timed = trial or self.profile is not None
        c.seconds = seconds = ffi.new("double[]", len(program.stages)) if timed else ffi.NULL
        while not self.advance(SLICE_SECONDS):
            if stopped():
                return 0
        done, slot = 1, program.results[0]
        with self._workers as pool:
            lib.np_sample(program.c, c, pool, slot, self._samplers, 0, self._drawn)
            if steps > 1 and self.typical and not timed:
                untils = [segment.job.until for segment in segments]
                done = lib.np_decode(
                    program.c, c, pool, slot, self._samplers, untils, steps, self._drawn
                )
        self.seconds = (perf_counter() - start) / done
        program.weights.after_step()
        if trial:
            program.reader.record(self.tokens, list(seconds))
        if self.profile is not None:
            for stage, spent in zip(program.stages, seconds, strict=False):
                self.profile[stage] += spent
        drawn = ffi.unpack(self._drawn, self.wanted * done)
        for segment in segments:
            first, end = segment.first_wanted, segment.first_wanted + segment.wanted
            segment.drawn = drawn[first:end] if done == 1 else drawn[first :: self.wanted]
        return done

    def advance(self, seconds: float) -> bool:
        """Run ops for about this long. Return whether the last has run."""
        program, c = self.program, self._c
        with self._workers as pool:
            lib.np_run(program.c, c, pool, seconds)
        if c.next < len(program.stages):
            op = program.stages[c.next].op
            if isinstance(op, values.Custom) and not op.address:
                self._run_in_numpy(op)
        return bool(c.next == len(program.stages))

    def results(self) -> list[Floats]:
        """Finish a step that is no job's. Each output's rows hold until the next."""
        while not self.advance(SLICE_SECONDS):
            pass
        self.program.weights.after_step()
        return [self.view(slot) for slot in self.program.results]

    def view(self, slot: Any) -> Floats:
        start = lib.np_slot_start(self.program.c, self._c, slot)
        count = self.wanted if slot.wanted else self.tokens
        return self._workspace[start : start + count * slot.width].reshape(count, slot.width)

    def free(self) -> None:
        self._workspace: Floats = np.empty(0, np.float32)

    def _reserve(self, rows: int) -> None:
        self._c.segments = self._segments = ffi.new("np_segment[]", rows)
        self._samplers = ffi.new("np_sampler *[]", rows)
        self._drawn = ffi.new("int32_t[]", rows * MOST_STEPS)

    def _begin(self, program: Program, ids: list[int], count: int, wanted: int, rank: int) -> None:
        c = self._c
        c.ids = self._ids = ffi.new("int32_t[]", ids)
        c.segment_count, c.tokens, c.wanted, c.rank = count, len(ids), wanted, rank
        c.next, c.resume, c.seconds = 0, 0, ffi.NULL
        self.program, self.tokens, self.wanted = program, len(ids), wanted
        size = lib.np_workspace_bytes(program.c, c, self._workers.threads)
        if size > self._workspace.nbytes:
            self.free()
            self._pool.reserve(size, purpose := "the working memory", paged=False)
            self._workspace = as_array(allocate(size, purpose), size).view(np.float32)
            c.workspace, c.capacity = ffi.cast("uint8_t *", self._workspace.ctypes.data), size

    def _run_in_numpy(self, op: values.Custom) -> None:
        slots, c, began = self.program.slots, self._c, perf_counter()
        if len(out := self.view(slots[op])):
            sources = self.program.stages[c.next].inputs
            out[:] = call_custom(op, [np.array(self.view(slots[x])) for x in sources if x])
        if c.seconds:
            c.seconds[c.next] += perf_counter() - began
        c.next += 1
