"""One loop for all of a model's work: plan, run a step in C, and hand each job its rows.

Whoever waits drives. Callers queue up, and the first runs steps for all until its own wait is over.
So there is no background thread, and fork and Ctrl-C keep working. A caller joins and leaves the
queue in one dict operation each, so that an interrupt cannot leave it there to block the rest.
"""

import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np

from nopal.engine.job import Job
from nopal.engine.lowering import Fused
from nopal.engine.memory import allocate, as_array
from nopal.engine.pages import PagePool
from nopal.engine.planner import MAX_RUNNING, Planner
from nopal.engine.step import Segment, Step
from nopal.engine.threads import Workers
from nopal.errors import ModelError, NopalError
from nopal.graph.values import Floats

T = TypeVar("T")
_POLL_SECONDS = 0.1  # how often a waiting caller looks at its cancel event


class Scheduler:
    def __init__(self, pool: PagePool, workers: Workers, free: Callable[[], None]) -> None:
        self.pool = pool
        self.planner = Planner(pool)
        self.closed = False
        self.profile: defaultdict[Fused, float] | None = None  # seconds, by stage
        self._workers = workers
        self._free = free
        self._waiters: dict[int, tuple[SimpleQueue[None], Callable[[], bool]]] = {}
        self._errands: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._step: Step | None = None
        self._torn = False  # whether the last driver was interrupted between two steps
        self._taking: Job | None = None
        self._workspace: Floats = np.empty(0, np.float32)
        _schedulers.add(self)

    def check_open(self) -> None:
        if self.closed:
            raise NopalError("this model is closed")

    def submit(self, job: Job) -> None:
        if not job.retired:
            self.planner.jobs[job] = None

    def run(self, jobs: Iterable[Job], width: int = 2 * MAX_RUNNING) -> None:
        """See jobs to their ends, `width` at a time. The first error ends them all."""
        active: list[Job] = []
        upcoming = iter(jobs)
        try:
            while True:
                for job in islice(upcoming, width - len(active)):
                    active.append(job)
                    self.submit(job)
                if not active:
                    return
                self.wait(lambda: any(job.needs_caller for job in active))
                for job in [job for job in active if job.needs_caller]:
                    job.attend()
                    if job.over:
                        active.remove(job)
        finally:
            for job in active:
                job.abandoned = True

    def between_steps(self, errand: Callable[[], T]) -> T:
        """Call a function while no step runs, so that it may use sequences and the pool."""
        future: Future[T] = Future()
        try:
            self._errands.append((errand, future))
            self.wait(future.done)
        finally:
            future.cancel()
        return future.result()

    def wait(self, until: Callable[[], bool]) -> None:
        """Any thread may call `until`."""
        me, bell = threading.get_ident(), SimpleQueue[None]()
        if self.driven_here:
            raise NopalError("a model cannot be used from inside one of its own steps")
        try:
            self._waiters[me] = bell, until
            while not until():
                self.check_open()
                if next(iter(self._waiters.copy())) == me:
                    self._turn()
                else:
                    with suppress(Empty):
                        bell.get(timeout=_POLL_SECONDS)
        finally:
            self._waiters.pop(me, None)
            self._ring()
            if self.closed and not self._waiters:
                self._close_now()

    @property
    def driven_here(self) -> bool:
        """Whether this is a signal handler or a custom op, on a thread that is waiting."""
        return threading.get_ident() in self._waiters

    def close(self) -> None:
        """Stop any step in progress, then free everything."""
        self.closed = True
        if not self.driven_here:  # or else this thread's wait does so on its way out
            while self._waiters:
                self._ring()
                time.sleep(0.002)
            self._close_now()

    def _close_now(self) -> None:
        self._step, self._workspace = None, np.empty(0, np.float32)
        self.planner.jobs.clear()
        self.planner.users.clear()
        self.pool.close()
        self._free()

    def _ring(self) -> None:
        for place, (bell, until) in enumerate(list(self._waiters.values())):
            if place == 0 or self.closed or until():
                bell.put(None)

    def _turn(self) -> None:
        if self._torn:
            self._mend("another thread's KeyboardInterrupt")
        if (step := self._step) is None:
            self._torn = True
            self._start()
            self._torn = False
            self._ring()
        elif all(segment.job.over for segment in step.segments):
            self._step = None
        else:
            try:
                finished = step.run_slice()
            except NopalError as error:
                self._step = None
                self._blame(step.segments, error)
                return
            if finished:
                self._torn, self._step = True, None
                self._deliver(step)
                self._torn = False
                self._ring()

    def _start(self) -> None:
        if self._errands:
            for job in [job for job in list(self.planner.jobs) if job.over]:
                self.planner.retire(job)
            while self._errands:
                errand, future = self._errands[0]
                with suppress(InvalidStateError):  # its caller may give up at any moment
                    try:
                        future.set_result(None if future.done() else errand())
                    except Exception as error:
                        future.set_exception(error)
                self._errands.popleft()
            return
        while any(job.expected for job in list(self.planner.users.values())):
            time.sleep(1e-4)
        if segments := self.planner.plan():
            step = Step(segments, self._workers, self.profile is not None)
            try:
                step.find_room(lambda size: self._working_memory(size, segments))
                self._step = step
            except NopalError as error:
                self._blame(segments, error)

    def _working_memory(self, size: int, segments: list[Segment]) -> Floats:
        if size > self._workspace.nbytes:
            self._workspace, purpose = np.empty(0, np.float32), "the working memory"
            while self.pool.system_room(size) < size:
                if not (
                    self.pool.give_up(size) or self.planner.set_back_one(segments[0].job, segments)
                ):
                    break
            self.pool.charge(size, purpose)
            self._workspace = as_array(allocate(size, purpose), size).view(np.float32)
        return self._workspace

    def _blame(self, segments: list[Segment], error: NopalError) -> None:
        """A step failed. Its jobs go on one at a time, until it is known whose fault that was."""
        for segment in segments:
            if len(segments) == 1 and not segment.drafts:
                segment.job.error = error
            segment.job.careful = True

    def _deliver(self, step: Step) -> None:
        if step.tokens == step.wanted:
            self.planner.cost.record(step.tokens, step.seconds)
        if self.profile is not None and step.stage_seconds:
            for stage, seconds in zip(step.program.stages, step.stage_seconds, strict=True):
                self.profile[stage] += seconds
        start = time.perf_counter()
        segments = [segment for segment in step.segments if not segment.job.over]
        for segment in segments:
            job, rows, accepted = segment.job, step.rows(segment), 0
            if job.finite and not step.is_finite(rows):
                self._spoilt(segment)
                continue
            self._taking = job
            try:
                accepted = job.take(rows, segment.drafts) if segment.wanted else 0
            except Exception as error:
                job.error = error
            job.sequence.advance(segment.count, segment.drafts, accepted)
            self._taking = None
        seconds = step.seconds + time.perf_counter() - start
        for segment in segments:
            segment.job.spend(segment.count, seconds)
            if segment.job.over:
                self.planner.retire(segment.job)

    def _spoilt(self, segment: Segment) -> None:
        """A NaN reaches the earlier tokens of its step. So a draft, or a borrowed page, may be
        what spoilt this job, and then it tries again without them."""
        job = segment.job
        if job.careful or not (job.sequence.borrowed or segment.drafts):
            job.error = ModelError(
                "the model computed NaN or infinite values: its weights are corrupt, or "
                "an activation overflowed"
            )
        job.careful = True
        job.sequence.isolate()

    def _mend(self, cause: str) -> None:
        """The sequences may be half changed, so they are computed again."""
        self._step = None
        if self._taking is not None and not self._taking.fulfilled:
            self._taking.error = NopalError(f"this call was interrupted by {cause}")
        for sequence in list(self.planner.users):
            sequence.forget()
        self._taking, self._torn = None, False

    def _after_fork(self) -> None:
        """The threads that were waiting do not exist in the child, so their work ends here."""
        if self._waiters:
            self._waiters.clear()
            self._errands.clear()
            for job in list(self.planner.jobs):
                job.error = NopalError("this call was interrupted by a fork")
            self._mend("a fork")


def _after_fork() -> None:
    for scheduler in list(_schedulers):
        scheduler._after_fork()


_schedulers: WeakSet[Scheduler] = WeakSet()
os.register_at_fork(after_in_child=_after_fork)
