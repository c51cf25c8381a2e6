"""Choose each token of one reply.

The order is llama.cpp's: biases, penalties, top-k, top-p, min-p, and the temperature last. With
the default options it all happens in C, for every row of a step at once.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nopal.engine import top_k
from nopal.engine.native import chosen_isa, ffi, floats, kernel_sets, lib
from nopal.errors import InputError
from nopal.sampling.options import Logits, LogitsProcessor, ReplySettings

if TYPE_CHECKING:
    from nopal.sampling.grammar import Constraint

_AHEAD = 32  # random numbers that are ready for a step, which has fewer rows of one reply


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before any sampling option changes it.

    `top` holds the (id, log-probability) of the likeliest tokens at that place, best first.
    """

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


def logprob(logits: Logits, token: int, alternatives: int) -> Logprob:
    peak = float(logits.max())
    total = peak + math.log(np.exp(logits - peak).sum(dtype=np.float64))
    best = top_k(logits, min(alternatives, len(logits))).tolist() if alternatives else []
    top = tuple((i, float(logits[i]) - total) for i in best)
    return Logprob(token, float(logits[token]) - total, top)


class Sampler:
    def __init__(self, settings: ReplySettings, prompt: Sequence[int]) -> None:
        self._settings = s = settings
        self.constraint: Constraint | None = None
        self.ids = list(prompt)
        self._counts: Counter[int] = Counter()  # of the reply alone
        self._random = random.Random(s.seed)
        self._biased = np.array(list(s.logit_bias), np.intp)
        self._biases = np.array(list(s.logit_bias.values()), np.float32)
        self._counted = bool(s.presence_penalty or s.frequency_penalty)
        self._repeats = s.repeat_penalty != 1 and s.repeat_last_n > 0
        self._adjusts = bool(s.logit_bias or s.logits_processor or self._counted or self._repeats)
        k = 1 if s.temperature == 0 else s.top_k or 1 << 30
        fields = {"top_p": s.top_p, "min_p": s.min_p, "temperature": s.temperature}
        randoms = [self._random.random() for _ in range(2 * _AHEAD)]
        self._c = ffi.new("np_sampler *", fields | {"k": min(k, 1 << 30), "random": randoms})
        self._used, self._kernels = 0, kernel_sets()[chosen_isa()]
        # With this, a step draws the tokens of the reply's rows, which are then set as `drawn`.
        self.in_step = self._c if k <= lib.NP_CANDIDATES and not self._adjusts else ffi.NULL
        self.drawn: list[int] = []

    def sample(self, logits: Logits) -> int:
        """Choose a token and take note of it. `logits` is left as it was."""
        token = self.drawn.pop(0) if self.drawn else -1
        if token < 0:
            token = self._draw(logits)
        self._c.next = self._used = (self._used + 1) % _AHEAD
        if not self._used:
            fresh = [self._random.random() for _ in range(_AHEAD)]
            self._c.random = [*self._c.random[_AHEAD : 2 * _AHEAD], *fresh]
        self.ids.append(token)
        if self._counted:
            self._counts[token] += 1
        if self.constraint:
            self.constraint.accept(token)
        return token

    def foresee(self, logits: Logits, ahead: int) -> int:
        """What would be drawn from these logits, that many tokens after the next one."""
        if self._c.k > lib.NP_CANDIDATES:
            return int(logits.argmax())
        self._c.next = self._used + ahead
        token = int(lib.np_draw(self._kernels, self._c, floats(logits), len(logits)))
        self._c.next = self._used
        return token

    def rewind(self, length: int, added: Sequence[int]) -> None:
        """Forget the tokens past this length, and go on from `added`."""
        if self._counted:
            self._counts -= Counter(self.ids[length:])
        self.ids[length:] = added

    def _draw(self, logits: Logits) -> int:
        if self._adjusts or self.constraint:
            logits = self._adjust(logits.copy())
        if (count := min(self._c.k, len(logits))) > lib.NP_CANDIDATES:
            return self._draw_many(logits, count)
        logits = np.ascontiguousarray(logits, np.float32)
        return int(lib.np_draw(self._kernels, self._c, floats(logits), len(logits)))

    def _adjust(self, logits: Logits) -> Logits:
        s = self._settings
        logits[self._biased] += self._biases
        if self._repeats:
            recent = np.array(self.ids[-s.repeat_last_n :], np.intp)
            seen = logits[recent]
            logits[recent] = np.where(seen > 0, seen / s.repeat_penalty, seen * s.repeat_penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = counts * s.frequency_penalty + s.presence_penalty
            logits[np.fromiter(self._counts, np.intp)] -= penalties
        for processor in s.logits_processor:
            logits = self._process(processor, logits)
        if self.constraint:  # last, so that nothing can bring a forbidden token back
            logits = self.constraint.mask(logits)
        peak = logits.max()
        if peak == -np.inf:
            raise InputError(
                "logit_bias, logits_processor and response_format leave no token to choose"
            )
        if not np.isfinite(peak):
            raise InputError(f"logit_bias, a penalty or logits_processor made a logit {peak}")
        return logits

    def _process(self, processor: LogitsProcessor, logits: Logits) -> Logits:
        result = processor(np.array(self.ids, np.int32), logits)
        try:
            changed = np.array(result, np.float32)
        except (TypeError, ValueError):
            changed = np.empty(0, np.float32)
        if changed.shape != logits.shape:
            raise InputError(f"logits_processor must return an array of {len(logits)} logits")
        return changed

    def _draw_many(self, logits: Logits, count: int) -> int:
        s = self._settings
        whole = count == len(logits)
        ids = np.arange(count) if whole else np.argpartition(logits, -count)[-count:]
        values = (logits if whole else logits[ids]).astype(np.float64)
        values -= values.max()
        odds = np.exp(values)
        total = odds.sum()
        # Tokens under this floor together hold less than top-p cuts off, so they need no sorting.
        kept = np.flatnonzero(odds >= max(s.min_p, (1 - s.top_p) * total / count * 0.99))
        if s.top_p < 1:
            kept = kept[np.argsort(-odds[kept], kind="stable")]
            kept = kept[: np.searchsorted(odds[kept].cumsum(), s.top_p * total) + 1]
        with np.errstate(over="ignore"):
            mass = np.exp(values[kept] / s.temperature).cumsum()
        point = self._c.random[self._used] * mass[-1]
        return int(ids[kept[np.searchsorted(mass, point, "right")]])
