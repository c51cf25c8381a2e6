"""A sequence of tokens, and the KV cache that goes with it."""

import operator
import threading
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nopal.checks import whole
from nopal.engine.memory import require
from nopal.engine.program import Program
from nopal.engine.runner import Runner, Step
from nopal.errors import ContextError, InputError, ModelError, OutOfMemoryError
from nopal.graph.values import Floats

BATCH = 256  # tokens in a step: enough to repay unpacking the weights
_BATCH_OUTPUT_BYTES = 32 << 20
_ALWAYS_LONG = 2**31 - 1


@dataclass(frozen=True)
class Limits:
    vocab: int
    context: int
    long_rope: bool


class Sequence:
    """For one user at a time. The results do not depend on how the tokens are split into calls."""

    def __init__(self, runner: Runner, program: Program, limits: Limits) -> None:
        self._runner = runner
        self._program = program
        self._limits = limits
        self._cache = runner.new_cache(program)
        self._tokens: list[int] = []
        self._cached = 0  # how many of the tokens have their keys and values in the cache
        self._regime = 0  # how many RoPE switches they were computed past

    @property
    def tokens(self) -> list[int]:
        return self._tokens[:]

    @property
    def cache_bytes(self) -> int:
        return self._cache.nbytes

    def __len__(self) -> int:
        return len(self._tokens)

    def eval(
        self, ids: Iterable[int], *, all_logits: bool = False, cancel: threading.Event | None = None
    ) -> Floats:
        """Append tokens, and return the last one's logits or each one's. A failure appends none."""
        logits = self.outputs(ids, all_logits, cancel)[0]
        return logits if all_logits else logits[0]

    def outputs(
        self,
        ids: Iterable[int],
        all_rows: bool,
        cancel: threading.Event | None = None,
        finite: bool = True,
    ) -> list[Floats]:
        """Append tokens, and return the rows of each of the program's outputs."""
        before = len(self._tokens)
        added = self._checked(ids, before)
        try:
            self._tokens += added
            return self._catch_up(len(added) if all_rows else 1, cancel, finite)
        except BaseException:
            self.truncate(before)
            raise

    def resume(
        self, ids: Iterable[int], cancel: threading.Event | None = None
    ) -> tuple[Floats, int]:
        """Become `ids`. Return the last logits, and how many tokens came from the cache."""
        wanted = self._checked(ids, 0)
        same = min(self._cached, len(wanted) - 1)
        if self._tokens[:same] != wanted[:same]:
            same = next(i for i in range(same) if self._tokens[i] != wanted[i])
        self._cached = same
        try:
            self._tokens = wanted
            self._cache.shrink(len(wanted))
            self._choose_regime()
            reused = self._cached
            return self._catch_up(1, cancel, finite=True)[0][0], reused
        except BaseException:
            self.truncate(self._cached)  # what was done is kept for the next try
            raise

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens, and give back the memory of the rest."""
        self._cached = min(self._cached, whole("length", length, 0, 1 << 62))
        del self._tokens[length:]
        self._cache.shrink(self._cached)

    def close(self) -> None:
        self.truncate(0)

    def _checked(self, ids: Iterable[int], before: int) -> list[int]:
        try:
            if isinstance(ids, str | bytes):
                raise TypeError("text must be tokenized first")
            checked = [operator.index(token) for token in ids]
        except TypeError as error:
            raise InputError(f"token ids must be a list of whole numbers: {error}") from None
        if not checked:
            raise InputError("there are no tokens to evaluate")
        for token in (min(checked), max(checked)):
            if not 0 <= token < self._limits.vocab:
                raise InputError(f"the token id {token} is not from 0 to {self._limits.vocab - 1}")
        if before + len(checked) > self._limits.context:
            raise ContextError(before + len(checked), self._limits.context)
        return checked

    def _choose_regime(self) -> int:
        """Forget the cache if RoPE's frequencies change at this length. Return the length for C."""
        length = _ALWAYS_LONG if self._limits.long_rope else len(self._tokens)
        regime = bisect_left(self._program.switches, length)
        if regime != self._regime:
            self._cached = 0
            self._regime = regime
        return length

    def _catch_up(self, wanted: int, cancel: threading.Event | None, finite: bool) -> list[Floats]:
        """Evaluate the tokens that are not cached, and return the last `wanted` rows."""
        length, end = self._choose_regime(), len(self._tokens)
        self._cache.require(end)
        widths = [value.width for value in self._program.outputs]
        results = _arrays(wanted, widths)
        batch = (
            BATCH if wanted == 1 else min(BATCH, max(8, _BATCH_OUTPUT_BYTES // (4 * sum(widths))))
        )
        while (start := self._cached) < end:
            steps = -(-(end - start) // batch)
            stop = start + -(-(end - start) // steps)
            rows = slice(max(0, start - (end - wanted)), max(0, stop - (end - wanted)))
            step = Step(self._tokens[start:stop], start, length, [r[rows] for r in results])
            self._runner.run(self._program, self._cache, step, cancel)
            if finite and not step.finite:
                raise ModelError(
                    "the model computed NaN or infinite values: its weights are corrupt, or "
                    "an activation overflowed"
                )
            self._cached = stop
        return results


def _arrays(rows: int, widths: list[int]) -> list[Floats]:
    require(4 * rows * sum(widths), f"returning results for {rows} tokens")
    try:
        return [np.empty((rows, width), np.float32) for width in widths]
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot hold results for {rows} tokens: {error}") from None
