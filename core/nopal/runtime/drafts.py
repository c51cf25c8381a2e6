"""Guess a reply's next tokens, so that one step can check several. A guess changes no token."""

from bisect import bisect_right

import numpy as np

from nopal.engine import Engine, top_k
from nopal.engine.planner import CHUNK
from nopal.engine.price import Price
from nopal.engine.sequence import Sequence
from nopal.errors import NopalError

MOST_DRAFTS = 15
_REPEATED = (1, 2, 3, 4, 6, 8, 16)  # how many of the last tokens have been seen in that order
_IF_REPEATED = (0.12, 0.3, 0.5, 0.65, 0.75, 0.85, 0.92)
_CONFIDENT = (0, 0.3, 0.5, 0.7, 0.9)  # the draft model's probability for its best token
_IF_CONFIDENT = (0.3, 0.45, 0.6, 0.75, 0.9)
_PRIOR_TRIES = 6.0
_FADE = 0.95


class Chances:
    """How often each kind of guess has been right in this reply, lately."""

    def __init__(self, floors: tuple[float, ...], priors: tuple[float, ...]) -> None:
        self._floors = floors
        self._counts = [[prior * _PRIOR_TRIES, _PRIOR_TRIES] for prior in priors]

    def kind(self, measure: float) -> list[float]:
        """Its right guesses and its tries."""
        return self._counts[bisect_right(self._floors, measure) - 1]


class Drafter:
    """For one reply. It looks for the last tokens earlier in the text, or asks `engine`, if any."""

    def __init__(self, vocab: int, engine: Engine | None) -> None:
        self._vocab = vocab
        self._engine = engine
        self._sequence: Sequence | None = None
        self._text = ""  # a character for each token, so that str.rfind does the searching
        self._repeats = Chances(_REPEATED, _IF_REPEATED)
        self._confidence = Chances(_CONFIDENT, _IF_CONFIDENT)
        self._kinds: list[list[float]] = []  # of the guesses that are out
        self._typical = [0.6 * _PRIOR_TRIES, _PRIOR_TRIES]  # of all the model's guesses
        self._from_model = False

    def restart(self) -> None:
        """The tokens are no longer just those it has seen, with more after them."""
        self._text = ""

    def guess(self, target: Sequence, most: int, price: Price) -> list[int]:
        tokens = target.tokens
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        self._kinds, most = [], min(most, MOST_DRAFTS)
        length, end = self._longest_repeat()
        right, tries = self._repeats.kind(length) if length else (0, 1)
        self._from_model = self._engine is not None and right / tries < 0.7
        if self._engine is None or not self._from_model:
            return self._copy(tokens, length, end, most if length else 0, price)
        try:
            return self._ask(self._engine, target, most, price)
        except NopalError:  # the reply does not need it
            self._engine = self._sequence = None
            return []

    def learn(self, accepted: int) -> None:
        for place, kind in enumerate(self._kinds[: accepted + 1]):
            for counts in (kind, self._typical) if self._from_model else (kind,):
                counts[:] = counts[0] * _FADE + (place < accepted), counts[1] * _FADE + 1

    def close(self) -> None:
        if self._sequence is not None:
            self._sequence.release()
        self._sequence = None

    def _longest_repeat(self) -> tuple[int, int]:
        """The length of the longest ending that also stands earlier, and where it last ends."""
        text, found = self._text, (0, 0)
        for length in _REPEATED:
            if (at := text.rfind(text[-length:], 0, found[1] or len(text) - 1)) < 0:
                break
            found = length, at + length
        return found

    def _copy(self, tokens: list[int], length: int, end: int, most: int, price: Price) -> list[int]:
        drafts, chance = list[int](), 1.0
        while (count := len(drafts)) < most:
            kind = self._repeats.kind(length + count)
            if not price.buy(chance := chance * kind[0] / kind[1]):
                break
            at = end + count
            drafts.append(tokens[at] if at < len(tokens) else drafts[at - len(tokens)])
            self._kinds.append(kind)
        return drafts

    def _ask(self, engine: Engine, target: Sequence, most: int, price: Price) -> list[int]:
        tokens = target.tokens

        def worth_asking(chance: float) -> bool:
            cost = engine.cost.one / price.seconds if price.seconds else 0
            return price.worth(chance * self._typical[0] / self._typical[1], cost)

        if len(tokens) + most > engine.context or max(tokens[-2:]) >= engine.network.config.vocab:
            return []
        if not worth_asking(1):  # let a run of bad luck fade, so that it is tried again
            self._typical[0] += 0.02 * (0.6 * self._typical[1] - self._typical[0])
            return []
        sequence = self._sequence = self._sequence or engine.sequence(scope=target.scope)
        sequence.become(tokens, len(tokens) - 1)
        sequence.reuse(len(tokens) - 1)
        new = tokens[sequence.cached : sequence.cached + CHUNK]
        if max(new) >= engine.network.config.vocab:
            raise NopalError("the draft model lacks one of these tokens")
        drafts, chance = list[int](), 1.0
        while len(drafts) < most and worth_asking(chance):
            sequence.extend(drafts[-1:])
            logits = engine.forward(sequence, len(new))[0][0][: self._vocab]
            if sequence.cached < len(tokens):
                break  # a long prompt takes it several steps, so that it stalls nobody
            if not drafts and sequence.layout.state_bytes:  # to come back to, if a guess is wrong
                sequence.share()
            best = top_k(logits, 8)
            kind = self._confidence.kind(1 / np.exp(logits[best] - logits[best[0]]).sum())
            if not price.buy(chance := chance * kind[0] / kind[1]):
                break
            drafts += (new := [int(best[0])])
            self._kinds.append(kind)
        return drafts
