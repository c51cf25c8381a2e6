"""Decide what the next step holds: who is admitted, whose tokens go in, and who is preempted."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from traceback import clear_frames
from weakref import ref

from nopal.engine.job import Job, State
from nopal.engine.layout import PAGE
from nopal.engine.memory import refusal
from nopal.engine.pages import PagePool
from nopal.engine.price import Price, StepCost
from nopal.engine.sequence import Sequence
from nopal.engine.spans import Patches, overlapping
from nopal.engine.step import MOST_STEPS, Segment
from nopal.errors import NopalError, OutOfMemoryError

MAX_RUNNING = 64
CHUNK = 256  # tokens in a step: enough to repay unpacking the weights
SHARED_CHUNK = 32  # of prompts, in a step that replies are waiting for
_RUN_SECONDS = 0.06  # that C may decode for, while a stream or a new request waits
_OUTPUT_BYTES = 32 << 20  # of a step's wanted rows


class Planner:
    """Jobs are served in order of arrival."""

    def __init__(self, pool: PagePool) -> None:
        self.jobs: dict[Job, None] = {}
        self.users: dict[Sequence, Job] = {}
        self.cost = StepCost()
        self.chunk = CHUNK
        self.unseen: tuple[Job, Patches] | None = None  # the oldest wait for an image's rows
        self.guessing = 0.0  # seconds, in the last plan
        self._pool = pool
        self._idle: dict[ref[Sequence], None] = {}  # lasting ones, the least recently used first
        self._turn = 0

    def set_state(self, job: Job, state: State, error: BaseException | None = None) -> None:
        if job.state is State.FINISHED:
            return
        if state is State.FINISHED:
            job.error = error
            if error is not None:  # its caller may keep it, and its frames' variables hold pages
                clear_frames(error.__traceback__)
            if self.users.get(sequence := job.sequence) is job:
                job.end()
                if not job.lasting:
                    sequence.release()
                elif ref(sequence) not in self._idle:
                    self._idle = dict.fromkeys([*(s for s in self._idle if s()), ref(sequence)])
                del self.users[sequence]
            self.jobs.pop(job, None)
        job.state = state
        if state is State.FINISHED or state is State.PAUSED:
            job.outbox.put(id(job))

    def attempt(self, job: Job, action: Callable[[], State]) -> None:
        """Put a job in the state that an action gives. An exception ends that job alone."""
        try:
            state = action()
        except Exception as error:
            return self.set_state(job, State.FINISHED, error)
        self.set_state(job, state)

    def sweep(self) -> None:
        for job in [job for job in self.jobs if job.stopped()]:
            closed = NopalError("this session is closed") if job.sequence.closed else None
            self.set_state(job, State.FINISHED, closed)

    def plan(self) -> list[Segment]:
        self.sweep()
        self.unseen, self.guessing = None, 0
        if len(running := self._running()) < len(self.jobs):
            self._admit(MAX_RUNNING - len(running))
            running = self._running()
        if len(running) > 1:  # programs cannot share a step, nor suspects, so they take turns
            self._turn += 1
            groups = [job if job.suspect else job.sequence.program for job in running]
            turns = list(dict.fromkeys(groups))
            ours = turns[self._turn // 2 % len(turns)]
            running = [job for job, group in zip(running, groups, strict=True) if group is ours]
        return self._fill(running) if running else []

    def steps(self, segments: list[Segment]) -> int:
        """How many steps C may take in a row, each with the tokens that the last one drew."""
        active = sum([job.state is not State.PAUSED for job in self.jobs])
        if not self.cost.last or not segments[0].job.sequence.program.repeatable:
            return 1
        most = min(MOST_STEPS, int(_RUN_SECONDS / self.cost.last)) if active == len(segments) else 1
        for segment in segments:
            if (
                most < 2
                or (job := segment.job).suspect
                or (segment.count, segment.wanted) != (1, 1)
            ):
                return 1
            most = min(most, job.steps(), PAGE - job.sequence.cached % PAGE)
        return most

    def make_room(self, job: Job, need: Callable[[], object], planned: list[Segment]) -> None:
        """Retry what runs out of memory, preempting the sequences that matter less than the job."""
        while True:
            try:
                need()
                return
            except OutOfMemoryError:
                if not self._preempt(job, {segment.job for segment in planned}):
                    raise

    def _running(self) -> list[Job]:
        return [job for job in self.jobs if job.state is State.RUNNING]

    def _admit(self, places: int) -> None:
        blocked = False  # once a prompt waits for memory, so do the later ones
        for job in [job for job in self.jobs if job.state is State.WAITING]:
            user = self.users.get(job.sequence)
            if places and (user is job or not (blocked or (user and user.exclusive))):
                self.attempt(job, partial(self._start, job, blocked))
                blocked = blocked or job.state is State.WAITING
                places -= job.state is State.RUNNING

    def _start(self, job: Job, blocked: bool) -> State:
        """It runs if its prompt has room beside the others'. One that never will is refused now."""
        if (user := self.users.get(sequence := job.sequence)) is not job:
            if user is not None:
                advice = "give each concurrent reply a session of its own"
                message = f"a later call took this session before the reply was finished; {advice}"
                self.set_state(user, State.FINISHED, NopalError(message))
            self.users[sequence] = job
            job.start()
        if sequence.cached and len(sequence.tokens) - sequence.cached <= PAGE:
            return State.RUNNING
        need, claimed = self._need(job), sum(map(self._need, self._running()))
        used = self._pool.used
        if need > (capacity := self._pool.room(need + claimed - used) + used):
            raise refusal(need, capacity, f"growing the KV cache to {len(sequence.tokens)} tokens")
        return State.WAITING if blocked or need + claimed > capacity else State.RUNNING

    def _need(self, job: Job) -> int:
        return job.sequence.layout.bytes_for(len(job.sequence.tokens), self.chunk)

    def _fill(self, running: list[Job]) -> list[Segment]:
        width = sum([value.width for value in running[0].sequence.program.outputs])
        rows = max(16, _OUTPUT_BYTES // (4 * width))
        segments: list[Segment] = []
        prompts = []
        for job in running:
            if _pending(job) > 1 and not (
                job.decoding and job.sequence.written == job.first_wanted
            ):
                prompts.append(job)
            elif rows > len(segments) and self._sees(job):
                self._add(job, _pending(job), segments)
        replies, rows = segments[:], rows - len(segments)
        if prompts:
            rows = self._add_prompts(prompts, segments, rows)
        price, start = Price(self.cost, sum([s.count for s in segments])), perf_counter()
        for segment in replies:
            job = segment.job
            if rows > 0 and not job.suspect and (drafts := job.draft(price)[:rows]):
                try:
                    job.sequence.grow(segment.count, len(drafts))
                except OutOfMemoryError:
                    break
                job.sequence.drafts = drafts
                segment.wanted += len(drafts)
                rows -= len(drafts)
        self.guessing = perf_counter() - start
        return segments

    def _sees(self, job: Job) -> bool:
        """Whether every image that it has yet to evaluate has its rows."""
        for span in job.sequence.spans:
            if span.stop > job.sequence.cached and span.patches.rows is None:
                self.unseen = self.unseen or (job, span.patches)
                return False
        return True

    def _add_prompts(self, jobs: list[Job], segments: list[Segment], rows: int) -> int:
        leaders: list[Job] = []
        for job in jobs:
            job.sequence.reuse(job.first_wanted)
            if job.state is State.RUNNING and not any(_follows(job, each) for each in leaders):
                leaders.append(job)
        leaders, room = [job for job in leaders if self._sees(job)], self.chunk
        if segments:
            room = min(room, max(SHARED_CHUNK, SHARED_CHUNK // 2 * len(leaders)))
        if self._turn % 2:  # so that short prompts get past a long one, yet cannot starve it
            leaders.sort(key=_pending)
        for job in leaders:
            sequence = job.sequence
            if sequence.layout.causal:
                ends = [len(sequence.tokens), job.first_wanted + rows, *sequence.stops]
                count = min([room, *(e - sequence.cached for e in ends if e > sequence.cached)])
                if sequence.layout.both_ways and count > 0:  # an image goes in whole
                    end = sequence.cached + count
                    count += sum(span.stop - end for span in overlapping(sequence.spans, end, end))
            else:  # a text goes in whole
                count = _pending(job) if not segments or _pending(job) <= room else 0
            if count > 0 and rows > 0 and self._add(job, count, segments):
                room, rows = room - count, rows - segments[-1].wanted
        return rows

    def _add(self, job: Job, count: int, segments: list[Segment]) -> bool:
        """If memory is short, the job waits for older ones, or fails if there are none."""
        if job.state is not State.RUNNING:
            return False  # an older job has just preempted it
        end = (sequence := job.sequence).cached + count
        try:
            self.make_room(job, partial(sequence.grow, count), segments)
        except OutOfMemoryError as error:
            if any(other.pages for other in self.users if other is not sequence):
                return False
            need = sequence.layout.bytes_for(end, count)
            if need > (capacity := self._pool.room(need) + self._pool.used):
                too_large = refusal(need, capacity, f"growing the KV cache to {end} tokens")
                self.set_state(job, State.FINISHED, too_large)
            elif job.recomputed < len(sequence.tokens):
                # It fits, but not beside a page that it must copy, or those of a dying session.
                job.recomputed = len(sequence.tokens)
                self._pool.clear()
                sequence.forget()
            else:
                self.set_state(job, State.FINISHED, error)
            return False
        segments.append(Segment(job, count, max(0, end - job.first_wanted)))
        return True

    def _preempt(self, job: Job, planned: set[Job]) -> bool:
        """Take the pages of one sequence, which is computed again when it is needed."""
        if job.sequence.trim():
            return True
        jobs = list(self.jobs)
        resting = [each for each in jobs if each.state is not State.RUNNING]
        victims = [each for each in resting + jobs[: jobs.index(job) : -1] if each not in planned]
        idle = [s for each in self._idle if (s := each()) and s not in self.users]
        for sequence in idle + [v.sequence for v in victims if self.users.get(v.sequence) is v]:
            if sequence.pages:
                sequence.release()
                if (user := self.users.get(sequence)) and user.state is State.RUNNING:
                    self.set_state(user, State.WAITING)
                return True
        return False


def _pending(job: Job) -> int:
    return len(job.sequence.tokens) - job.sequence.cached


def _follows(job: Job, leader: Job) -> bool:
    """Whether an older job is about to evaluate tokens that this one can then take."""
    ours, theirs = job.sequence, leader.sequence
    ahead = slice(ours.cached, min(ours.cached + 8, len(theirs.tokens)))
    if theirs.family != ours.family or theirs.tokens[ahead] != ours.tokens[ahead]:
        return False
    shared = min(same := ours.shares(theirs.tokens, theirs.spans), job.first_wanted)
    if same < theirs.prompt or theirs.layout.state_bytes:
        shared -= shared % PAGE
    if shared <= max(ours.cached, theirs.cached):
        return False
    theirs.stops.update([shared] if theirs.layout.state_bytes else [])
    return True
