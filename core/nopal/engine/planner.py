"""Decide what the next step holds: who is let in, whose tokens go in, and who gives up memory."""

from collections.abc import Iterator
from weakref import WeakSet

from nopal.engine.job import Job
from nopal.engine.memory import refusal
from nopal.engine.pages import PagePool
from nopal.engine.price import Price, StepCost
from nopal.engine.sequence import WORTH_SHARING, Sequence, common
from nopal.engine.step import Segment
from nopal.errors import NopalError, OutOfMemoryError

MAX_RUNNING = 64
CHUNK = 256  # tokens in a step: enough to repay unpacking the weights
SHARED_CHUNK = 32  # of prompts, in a step that replies are waiting for
_OUTPUT_BYTES = 32 << 20  # of a step's wanted rows


class Planner:
    """Jobs are served in order of arrival. It sets a job's `error` to end it."""

    def __init__(self, pool: PagePool) -> None:
        self.jobs: dict[Job, None] = {}  # any thread may add one
        self.cost = StepCost()
        self.chunk = CHUNK
        self.users: dict[Sequence, Job] = {}
        self._pool = pool
        self._idle: WeakSet[Sequence] = WeakSet()  # lasting ones that may hold pages
        self._turn = 0

    def retire(self, job: Job) -> None:
        sequence = job.sequence
        if self.users.get(sequence) is job:
            if not job.lasting:
                sequence.release()
            else:
                self._idle.add(sequence)
                if job.error is not None or not job.fulfilled:
                    sequence.truncate(job.fallback)
                elif not job.exclusive:
                    sequence.publish()
            del self.users[sequence]
            job.leave()
        job.retired = True
        self.jobs.pop(job, None)

    def evict(self, sequence: Sequence, error: NopalError) -> None:
        """End the job that is using a sequence, if any."""
        if (job := self.users.get(sequence)) is not None:
            job.error = job.error if job.over else error
            self.retire(job)

    def plan(self) -> list[Segment]:
        self._turn += 1
        for job in [job for job in list(self.jobs) if job.over]:
            self.retire(job)
        if not (running := list(self._running())):
            return []
        # Jobs with different programs cannot share a step, so the programs take turns.
        programs = list(dict.fromkeys(job.sequence.program for job in running))
        program = programs[self._turn % len(programs)]
        running = [job for job in running if job.sequence.program is program]
        if careful := [job for job in running if job.careful]:
            others = [job for job in running if not job.careful]
            running = others if others and self._turn // len(programs) % 2 else careful[:1]
        rows = max(16, _OUTPUT_BYTES // (4 * sum(value.width for value in program.outputs)))
        return self._fill(running, rows)

    def _running(self) -> Iterator[Job]:
        """The jobs that are let in, each with its sequence up to date."""
        count, queue_stopped = 0, False
        for job in list(self.jobs):
            if count == MAX_RUNNING:
                return
            if job.retired or job.paused or (queue_stopped and not job.admitted):
                continue
            try:
                if not (job.begun or self._begin(job)):
                    continue
                job.update()
                job.admitted = job.admitted or self._fits(job)
            except Exception as error:
                job.error = error
                continue
            if job.admitted:
                count += 1
                yield job
            else:
                queue_stopped = True

    def _begin(self, job: Job) -> bool:
        if (older := self.users.get(job.sequence)) is not None and older is not job:
            if older.exclusive and not older.over:
                return False
            self.evict(
                job.sequence,
                NopalError(
                    "a later call took this session before the reply was finished; "
                    "give each concurrent reply a session of its own"
                ),
            )
        self.users[job.sequence], job.begun = job, True
        return True

    def _fits(self, job: Job) -> bool:
        """Whether its prompt has room beside the others'. One that never will is refused now."""
        sequence = job.sequence
        if len(sequence.tokens) - sequence.cached == 1 and sequence.cached:
            return True
        others = [j for j in self.users.values() if j.admitted and not j.paused and j is not job]
        need, claimed = self._need(job), sum(map(self._need, others))
        capacity = self._pool.room(need + claimed - self._pool.used) + self._pool.used
        if need > capacity:
            raise refusal(need, capacity, f"growing the KV cache to {len(sequence.tokens)} tokens")
        return need + claimed <= capacity

    def _need(self, job: Job) -> int:
        return job.sequence.layout.bytes_for(len(job.sequence.tokens), self.chunk)

    def _fill(self, running: list[Job], rows: int) -> list[Segment]:
        def pending(job: Job) -> int:
            return len(job.sequence.tokens) - job.sequence.cached

        for job in running:
            if pending(job) > 1:
                job.sequence.reuse(job.first_wanted)
        replies = [job for job in running if pending(job) == 1][:rows]
        prompts = self._leaders([job for job in running if pending(job) > 1])
        room = self.chunk
        if replies:
            room = min(room, max(SHARED_CHUNK, SHARED_CHUNK // 2 * len(prompts)))
        if self._turn % 2:  # so that short prompts get past a long one, yet cannot starve it
            prompts.sort(key=pending)
        segments: list[Segment] = []
        for job in replies + prompts:
            sequence, skipped = job.sequence, job.first_wanted - job.sequence.cached
            if not job.admitted:
                continue  # an older job has just set it back
            if sequence.layout.causal:
                count = sequence.step_size(min(1 if job in replies else room, skipped + rows))
            else:  # a text goes in whole
                count = pending(job) if not segments or pending(job) <= room else 0
            if count > 0 and self._grow(job, count, segments):
                segments.append(Segment(job, count, max(0, count - skipped)))
                room -= 0 if job in replies else count
                rows -= segments[-1].wanted
        price = Price(self.cost, sum(segment.count for segment in segments))
        for segment in segments:
            if segment.count == segment.wanted == 1 and rows > 0 and not segment.job.careful:
                self._add_drafts(segment, price, rows)
                rows -= len(segment.drafts)
        return segments

    def _leaders(self, jobs: list[Job]) -> list[Job]:
        """Leave out each job whose next tokens an older one is about to evaluate."""
        leaders: list[Job] = []
        for job in jobs:
            ours = job.sequence
            start, end = ours.cached, ours.cached + WORTH_SHARING
            for theirs in (leader.sequence for leader in leaders if end <= job.first_wanted):
                if (
                    theirs.family == ours.family
                    and theirs.tokens[start:end] == ours.tokens[start:end]
                ):
                    shared = min(common(theirs.tokens, ours.tokens), job.first_wanted)
                    if shared >= end and shared > theirs.cached:
                        if theirs.layout.state_bytes:
                            theirs.stops -= set(range(shared - WORTH_SHARING, shared))
                            theirs.stops.add(shared)
                        break
            else:
                leaders.append(job)
        return leaders

    def _add_drafts(self, segment: Segment, price: Price, rows: int) -> None:
        job = segment.job
        try:
            if drafts := job.draft(price)[:rows]:
                job.sequence.grow(1 + len(drafts))
        except OutOfMemoryError:
            return
        segment.drafts, segment.wanted = drafts, 1 + len(drafts)

    def _grow(self, job: Job, count: int, planned: list[Segment]) -> bool:
        """If memory is short, set back idle sequences and then younger jobs; or else wait."""
        while True:
            try:
                job.sequence.grow(count)
                return True
            except OutOfMemoryError as error:
                if not (job.sequence.drop_snapshots() or self.set_back_one(job, planned)):
                    if not any(s.nbytes for s in self.users if s is not job.sequence):
                        job.error = self._too_large(job, count) or error
                    return False

    def _too_large(self, job: Job, count: int) -> OutOfMemoryError | None:
        length = job.sequence.cached + count
        need = job.sequence.layout.bytes_for(length, count)
        capacity = self._pool.room(need) + self._pool.used
        purpose = f"growing the KV cache to {length} tokens"
        return refusal(need, capacity, purpose) if need > capacity else None

    def set_back_one(self, job: Job, planned: list[Segment]) -> bool:
        """Take the pages of one sequence that matters less than the job. It is computed again."""
        jobs, busy = list(self.jobs), {segment.job for segment in planned}
        younger = [j for j in reversed(jobs[jobs.index(job) + 1 :]) if j not in busy]
        waiting = [j for j in jobs if j.paused or not j.admitted]
        victims = [j.sequence for j in waiting + younger if j.begun and j not in busy]
        for sequence in [s for s in self._idle if s not in self.users] + victims:
            if sequence is not job.sequence and sequence.nbytes:
                sequence.release()
                if sequence in self.users:
                    self.users[sequence].admitted = False
                return True
        return False
