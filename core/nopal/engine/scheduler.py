"""The engine's thread, which alone touches the planner, the pages and the sequences.

    callers --messages--> inbox --> plan, step in C, sample --> each job's outbox

Callers only put messages in and take results out. They hold no lock, so an interrupt can at worst
cancel its own job, and a signal handler may do anything. The thread ends when there is no work.
"""

import _thread
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, TypeVar
from weakref import ref

from nopal import host
from nopal.engine import numa
from nopal.engine.job import Job, State
from nopal.engine.native import lib
from nopal.engine.pages import PagePool
from nopal.engine.planner import MAX_RUNNING, Planner
from nopal.engine.sequence import Scope
from nopal.engine.spans import Patches
from nopal.engine.step import SLICE_SECONDS, Segment, Step
from nopal.engine.threads import Workers
from nopal.engine.towers import Towers
from nopal.errors import ModelError, NopalError, OutOfMemoryError

T = TypeVar("T")
IDLE_SECONDS = 0.1  # after which the thread ends
_ROUND_TRIP = 0.002  # how long a step waits for a caller that samples its own rows
_SHORTEST_SLICE = 0.02  # of a tower's run
_NOT_FINITE = lib.NP_NOT_FINITE


class Scheduler:
    def __init__(self, pool: PagePool, workers: Workers) -> None:
        self.pool, self.workers = pool, workers
        self.planner = Planner(pool)
        self.step = Step(pool, workers)
        self.towers = Towers(pool, workers)
        self.closed = False
        self.on_close: list[Callable[[], None]] = []
        self._reset()
        _schedulers[:] = [*(each for each in _schedulers if each()), ref(self)]

    def check_open(self) -> None:
        if self.closed:
            raise NopalError("this model is closed")

    def submit(self, jobs: list[Job]) -> None:
        self._post(partial(self.planner.jobs.update, dict.fromkeys(jobs)))

    def attend(self, job: Job, resume: bool = False) -> None:
        """Do what a job needs of its caller, and tell the engine if it can now go on."""
        if job.attend() or resume:
            self._post(partial(self._resume, job))

    def wait(self, outbox: SimpleQueue[T]) -> T:
        inbox = self._inbox
        while inbox is self._inbox:
            with suppress(Empty):  # on Windows, a wait without end would miss Ctrl-C
                return outbox.get(timeout=0.1)
        raise NopalError("this call was interrupted by a fork")

    def run(self, jobs: Iterable[Job], width: int = 2 * MAX_RUNNING) -> None:
        """See jobs to their ends, `width` at a time. The first error ends them all."""
        active, upcoming, outbox = dict[int, Job](), iter(jobs), SimpleQueue[int]()
        try:
            while (new := list(islice(upcoming, width - len(active)))) or active:
                for job in new:
                    job.outbox, active[id(job)] = outbox, job
                if new:
                    self.submit(new)
                if woken := active.get(self.wait(outbox)):
                    if woken.state is State.FINISHED:
                        del active[id(woken)]
                    self.attend(woken)
        finally:
            for job in active.values():
                job.cancelled = True

    def call(self, function: Callable[[], T]) -> T:
        """Call a function on the engine's thread, between two steps."""
        outbox = SimpleQueue[tuple[Any, Exception | None]]()

        def message() -> None:
            try:
                self.check_open()
                self.planner.sweep()
                outbox.put((function(), None))
            except Exception as error:
                outbox.put((None, error))

        self._post(message)
        result, error = self.wait(outbox)
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop any step in progress, and wait until everything is freed."""
        self.closed = True
        with suppress(NopalError):
            self.call(bool)

    def _post(self, message: Callable[[], None]) -> None:
        if _thread.get_ident() == self._thread:
            raise NopalError("a model cannot be used from inside one of its own steps")
        self._inbox.put(message)
        if not self._serving.locked():
            try:  # threading.Thread takes locks as it starts, which an interrupt could leave held
                _thread.start_new_thread(self._serve, ())
            except RuntimeError as error:
                raise OutOfMemoryError(f"the system refused to start a thread: {error}") from None

    def _serve(self) -> None:
        while not self._inbox.empty() and self._serving.acquire(blocking=False):
            self._thread = _thread.get_ident()
            self.workers.users.add(self)
            try:
                numa.move_home(self.workers.threads)
                while self._turn():
                    pass
            except BaseException as error:  # no caller may be left to wait for ever
                self._drop_jobs(error)
            finally:
                self.workers.leave(self)
                self._thread = 0
                self._serving.release()

    def _turn(self) -> bool:
        """Read the messages, and run a step. Return whether there may be more to do."""
        while not self._inbox.empty() or self._awaited:
            if not self._receive(_ROUND_TRIP):
                self._awaited.clear()
        if self.closed:
            self._free()
            return False
        if segments := self.planner.plan():
            self._run(segments)
        if self.planner.unseen:  # it gets as long as a step, so that streams keep half their rate
            seconds = max(_SHORTEST_SLICE, self.planner.cost.last) if segments else SLICE_SECONDS
            self._look(*self.planner.unseen, min(seconds, SLICE_SECONDS))
        else:
            self.towers.drop()
        if segments or self.planner.unseen:
            return True
        busy = any(job.state is not State.PAUSED for job in self.planner.jobs)
        more = self._receive(_ROUND_TRIP if busy else IDLE_SECONDS) or busy
        self._clock = perf_counter()
        return more

    def _receive(self, seconds: float) -> bool:
        try:
            message = self._inbox.get(timeout=seconds)
        except Empty:
            return False
        if self.closed:
            self._free()
        message()
        return True

    def _resume(self, job: Job) -> None:
        self._awaited.discard(job)
        if job.state is State.PAUSED:
            self.planner.attempt(job, lambda: job.resume() or State.WAITING)

    def _run(self, segments: list[Segment]) -> None:
        planner, step = self.planner, self.step
        try:
            planner.make_room(segments[0].job, partial(step.prepare, segments), segments)
            ran = step.run(segments, partial(self._unwanted, segments), planner.steps(segments))
        except NopalError as error:
            for segment in segments:
                self._suspect(segment.job, error if len(segments) == 1 else None)
            return
        if not ran:
            return
        before, self._clock = self._clock, perf_counter()
        if step.typical:  # with Python's share, of which a run of steps has less
            spent = (self._clock - before - planner.guessing) / ran
            planner.cost.record(step.tokens, min(spent, step.seconds + _ROUND_TRIP / 2))
        for segment in segments:
            if (job := segment.job).stopped():
                continue
            if job.finite and _NOT_FINITE in segment.drawn:
                self._spoilt(job)
                continue
            if ran > 1:  # they are drafts that cannot be wrong
                job.sequence.drafts = segment.drawn[:-1]
            elif not job.sequence.drafts:
                job.sequence.advance(segment.count)
            planner.attempt(job, partial(job.take, segment, self._clock - before))
            if job.state is State.PAUSED and job.samples_itself:
                self._awaited.add(job)

    def _unwanted(self, segments: list[Segment]) -> bool:
        return self.closed or all(segment.job.stopped() for segment in segments)

    def _look(self, job: Job, patches: Patches, seconds: float) -> None:
        if job.state is State.RUNNING:
            work = partial(self.towers.advance, patches, job.sequence.scope, seconds)
            try:
                self.planner.make_room(job, work, [])
            except Exception as error:
                self.planner.set_state(job, State.FINISHED, error)

    def _suspect(self, job: Job, error: NopalError | None) -> None:
        """A step failed. Its jobs go on one at a time, until it is known whose fault that was."""
        if error is not None and not job.sequence.drafts:
            self.planner.set_state(job, State.FINISHED, error)
        job.suspect, job.sequence.drafts = True, []

    def _spoilt(self, job: Job) -> None:
        """A NaN reaches the earlier tokens of its step. So a draft, or a page from the cache, may
        be what spoilt this job, and it tries once more without them."""
        job.sequence.forget()
        job.sequence.move_to(Scope.of(cache_prompt=False))
        self.pool.clear()
        cause = "its weights are corrupt, or an activation overflowed"
        error = ModelError(f"the model computed NaN or infinite values: {cause}")
        self._suspect(job, error if job.suspect else None)

    def _drop_jobs(self, error: BaseException) -> None:
        self.pool.clear()
        for sequence in self.planner.users:
            sequence.forget()
        for job in list(self.planner.jobs):
            self.planner.set_state(job, State.FINISHED, error)

    def _free(self) -> None:
        self._drop_jobs(NopalError("this model is closed"))
        self.workers.leave(self)
        self.step.free()
        self.towers.close()
        self.pool.close()
        while self.on_close:
            self.on_close.pop()()

    def _reset(self) -> None:
        self._inbox = SimpleQueue[Callable[[], None]]()
        self._serving = _thread.allocate_lock()  # held by the engine's thread, while there is one
        self._thread = 0
        self._awaited: set[Job] = set()
        self._clock = perf_counter()


def _after_fork() -> None:
    """The child has no engine threads, so what was in flight ends here."""
    for scheduler in [found for each in _schedulers if (found := each())]:
        scheduler._reset()
        scheduler.workers.reset()
        scheduler.towers.drop()
        if scheduler.planner.jobs:
            scheduler._drop_jobs(NopalError("this call was interrupted by a fork"))


_schedulers: list[ref[Scheduler]] = []
host.at_fork(after_in_child=_after_fork)
