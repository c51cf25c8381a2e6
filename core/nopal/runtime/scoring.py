"""The log-probabilities of continuations of one prompt, which is evaluated once."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import fsum
from threading import Event

from nopal.engine import Engine, top_k
from nopal.engine.job import Job
from nopal.engine.lora import Lora
from nopal.engine.sequence import Scope
from nopal.graph.values import Floats
from nopal.sampling.sampler import logprob

_TOGETHER = 16  # continuations, each of which copies the prompt's last page


@dataclass(frozen=True, kw_only=True)
class Score:
    """One continuation. The lists have an entry for each of its tokens."""

    tokens: list[int]
    logprob: float
    logprobs: list[float]
    is_greedy: bool  # whether each token was the likeliest
    top: list[tuple[tuple[int, float], ...]]  # the likeliest (id, log-probability) pairs


class _Tally:
    def __init__(self, tokens: list[int], top: int) -> None:
        self.tokens = tokens
        self._top = top
        self._logprobs: list[float] = []
        self._tops: list[tuple[tuple[int, float], ...]] = []
        self._greedy = True

    def receive(self, _: int, rows: list[Floats]) -> None:
        for row in rows[0]:
            token = self.tokens[len(self._logprobs)]
            found = logprob(row, token, self._top)
            self._logprobs.append(found.logprob)
            self._tops.append(found.top)
            self._greedy = self._greedy and int(top_k(row, 1)[0]) == token

    def score(self) -> Score:
        return Score(
            tokens=self.tokens,
            logprob=fsum(self._logprobs),
            logprobs=self._logprobs,
            is_greedy=self._greedy,
            top=self._tops,
        )


def score(
    engine: Engine,
    lora: Lora | None,
    prompt: list[int],
    continuations: list[list[int]],
    top: int,
    cancel: Event | None,
    scope: Scope,
) -> list[Score]:
    if not continuations:
        return []
    held = engine.sequence(lora, scope=scope)
    tallies = [_Tally(tokens, top) for tokens in continuations]
    after_prompt = engine.evaluate(held, prompt, cancel=cancel)
    engine.scheduler.call(held.share)

    def jobs() -> Iterator[Job]:
        for tally in tallies:
            tally.receive(0, after_prompt)
            if seen := tally.tokens[:-1]:
                sequence = engine.sequence(lora, scope=scope)
                yield engine.evaluation(sequence, prompt + seen, len(seen), tally.receive, cancel)

    engine.scheduler.run(jobs(), _TOGETHER)
    engine.scheduler.call(held.release)
    return [tally.score() for tally in tallies]
