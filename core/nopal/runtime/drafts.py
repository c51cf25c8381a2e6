"""Guess a reply's next tokens, so that one step can check several. A guess changes no token.

Each reply counts how often each kind of guess has been right, and the engine times its steps. A
token is guessed only while its chance is worth the guess and the wider step.
"""

from bisect import bisect_right
from time import perf_counter
from typing import Any

import numpy as np

from nopal.engine import top_k
from nopal.engine.native import ffi, lib
from nopal.engine.price import Price
from nopal.engine.sequence import Sequence
from nopal.engine.step import MOST_STEPS, Segment
from nopal.errors import NopalError
from nopal.runtime.guessers import Guesser
from nopal.sampling.sampler import Sampler

MOST_DRAFTS = 15
_REPEATED = (1, 2, 3, 4, 6, 8, 16)  # how many of the last tokens have been seen in that order
_IF_REPEATED = (0.08, 0.2, 0.4, 0.6, 0.75, 0.87, 0.94)
_CONFIDENT = (0, 0.3, 0.5, 0.7, 0.9)  # a network's probability for its guess
_IF_CONFIDENT = (0.3, 0.45, 0.6, 0.75, 0.9)
_TYPICAL = 0.65
_PRIOR_TRIES = 6.0
_FADE = 0.95


class Chance:
    """How often one kind of guess has been right in this reply, lately."""

    def __init__(self, prior: float) -> None:
        self.value, self._tries = prior, _PRIOR_TRIES

    def learn(self, right: bool) -> None:
        self._tries = self._tries * _FADE + 1
        self.value += (right - self.value) / self._tries


class Lookup:
    """Finds the last tokens earlier in the text."""

    def __init__(self) -> None:
        self.chances = [*map(Chance, _IF_REPEATED)]
        self.known = 0  # how many of the tokens the text is sure to hold
        self._ids = ffi.new("int32_t[]", 0)
        self._text = ffi.new("np_text *")
        self._price: Price | None = None

    def find(self, tokens: list[int], price: Price) -> tuple[int, int]:
        """The length of the longest ending that also stands earlier, and where it last ends."""
        if len(tokens) + MOST_STEPS > len(self._ids):
            self._text.ids = self._ids = ffi.new("int32_t[]", 2 * len(tokens) + MOST_STEPS)
            self.known = 0
        self._ids[self.known : len(tokens)] = tokens[self.known :]
        self._text.length = self.known = len(tokens)
        self._price = price
        return lib.np_find_repeat(self._text, _REPEATED[-1]), self._text.end

    def chance(self, length: int) -> Chance:
        return self.chances[bisect_right(_REPEATED, length) - 1]

    def watch(self) -> tuple[Any, int]:
        """For an np_until: the text, and the shortest repeat that would be worth a guess."""
        for length, chance in zip(_REPEATED, self.chances, strict=True):
            if self._price and self._price.worth(chance.value):
                return self._text, length
        return ffi.NULL, 0


class Drafter:
    """For one reply. With `fixed`, each step guesses that many tokens, whatever they are worth."""

    def __init__(self, guesser: Guesser | None, fixed: int | None) -> None:
        self.lookup = Lookup()
        self._guesser, self._fixed = guesser, fixed
        self._confidence = [*map(Chance, _IF_CONFIDENT)]
        self._typical = Chance(_TYPICAL)  # of all the network's guesses
        self._out: list[tuple[Chance, ...]] = []  # the kinds of each guess that is being checked

    def restart(self) -> None:
        """The tokens are no longer just those it has seen, with more after them."""
        self.lookup.known = 0
        if self._guesser:
            self._guesser.restart()

    def observe(self, segment: Segment) -> None:
        if self._guesser:
            self._guesser.observe(segment)

    def guess(self, target: Sequence, sampler: Sampler, most: int, price: Price) -> list[int]:
        self._out, most = [], min(most, self._fixed or MOST_DRAFTS)
        length, end = self.lookup.find(target.tokens, price)
        if self._guesser and not (length and self.lookup.chance(length).value >= 0.7):
            try:
                if drafts := self._ask(self._guesser, target, sampler, most, price):
                    return drafts
            except NopalError:  # the reply does not need it
                self._guesser, self._out = None, []
        tokens, drafts, chance = target.tokens, list[int](), 1.0
        while length and (count := len(drafts)) < most:
            kind = self.lookup.chance(length + count)
            if not self._buy(price, target, chance, kind):
                break
            at, chance = end + count, chance * kind.value
            drafts.append(tokens[at] if at < len(tokens) else drafts[at - len(tokens)])
        return drafts

    def learn(self, accepted: int) -> None:
        for place, kinds in enumerate(self._out[: accepted + 1]):
            for kind in kinds:
                kind.learn(place < accepted)
        if self._guesser:
            self._guesser.accept(accepted)

    def close(self) -> None:
        if self._guesser:
            self._guesser.close()

    def _buy(self, price: Price, target: Sequence, so_far: float, *kinds: Chance) -> bool:
        # On recurrent state, a wrong guess has the right ones before it evaluated again.
        again = so_far * (1 - kinds[0].value) * len(self._out) if target.state else 0
        if bought := bool(self._fixed) or price.buy(so_far * kinds[0].value, 1 + again):
            self._out.append(kinds)
        return bought

    def _ask(
        self, guesser: Guesser, target: Sequence, sampler: Sampler, most: int, price: Price
    ) -> list[int]:
        drafts, chance, cost = list[int](), 1.0, guesser.cost
        while len(drafts) < most:
            steps = cost.one / price.seconds if price.seconds and cost.settled else 0
            if not (self._fixed or price.worth(chance * self._typical.value, steps)):
                if not drafts:  # let a run of bad luck or a slow moment fade, to be tried again
                    self._typical.value += 0.02 * (_TYPICAL - self._typical.value)
                    cost.one *= 0.998
                break
            start = perf_counter()
            if (logits := guesser.logits(target, drafts, most)) is None:
                break
            # With the reply's own random number, it often draws what the model will.
            place = sampler.foresee(logits, len(drafts))
            odds = np.exp(np.minimum(logits[top_k(logits, 8)] - logits[place], 50)).sum()
            kind = self._confidence[bisect_right(_CONFIDENT, 1 / odds) - 1]
            if guesser.timely:
                cost.record(1, perf_counter() - start)
            price.spend(steps)
            token = guesser.token(place)
            if token is None or not self._buy(price, target, chance, kind, self._typical):
                break
            drafts.append(token)
            chance *= kind.value
        return drafts
