"""The networks that guess tokens: a smaller model, or the model's own head."""

from abc import ABC, abstractmethod

import numpy as np

from nopal.engine import Engine
from nopal.engine.native import ffi, floats, lib
from nopal.engine.planner import CHUNK
from nopal.engine.price import StepCost
from nopal.engine.program import Program
from nopal.engine.sequence import Sequence
from nopal.engine.step import Segment
from nopal.errors import NopalError
from nopal.graph.values import Floats

PANEL: int = lib.NP_PANEL


class Guesser(ABC):
    """For one reply, on the engine's thread. `cost` is that of a guess, in any reply.

    A large vocabulary is cut to a shortlist of its panels. That starts with the lowest ids, which
    are the commonest tokens, and takes in the panel of each token that the text has.
    """

    timely = True  # whether the last guess took as long as one usually does

    def __init__(self, engine: Engine, program: Program, vocab: int, cost: StepCost) -> None:
        self.cost = cost
        self._engine, self._program, self._vocab = engine, program, vocab
        self._panels = np.arange(len(program.shortlist), dtype=np.int32)
        self._listed = set(range(len(self._panels)))
        self._read = self._replaced = 0

    @abstractmethod
    def logits(self, target: Sequence, drafts: list[int], most: int) -> Floats | None:
        """For the token after the target's and these drafts, if it can guess now."""

    def token(self, place: int) -> int | None:
        """The id that has this place among the logits."""
        if len(self._panels):
            place = int(self._panels[place // PANEL]) * PANEL + place % PANEL
        return place if place < self._vocab else None

    def restart(self) -> None:
        self._read = 0

    def observe(self, segment: Segment) -> None:  # noqa: B027
        """See the results of the target's step."""

    def accept(self, count: int) -> None:  # noqa: B027
        """That many of that step's drafts were right."""

    def close(self) -> None:  # noqa: B027
        """The reply has ended."""

    def _list(self, tokens: list[int]) -> None:
        panels, rows = self._panels, self._engine.network.config.vocab
        if not len(panels):
            return
        for panel in dict.fromkeys(t // PANEL for t in tokens[self._read :] if t < rows):
            if panel not in self._listed:
                place = len(panels) - 1 - self._replaced % (len(panels) * 3 // 4)
                self._listed ^= {int(panels[place]), panel}
                panels[place], self._replaced = panel, self._replaced + 1
        self._program.shortlist[:], self._read = panels, len(tokens)


class DraftModel(Guesser):
    def __init__(self, engine: Engine, vocab: int, cost: StepCost) -> None:
        super().__init__(engine, engine.logits, vocab, cost)
        self._sequence: Sequence | None = None

    def logits(self, target: Sequence, drafts: list[int], most: int) -> Floats | None:
        engine, tokens = self._engine, target.tokens
        if len(tokens) + most > engine.context or max(tokens[-2:]) >= engine.network.config.vocab:
            return None
        sequence = self._sequence = self._sequence or engine.sequence(scope=target.scope)
        if drafts:
            sequence.extend(drafts[-1:])
        else:
            self._list(tokens)
            sequence.become(tokens, len(tokens) - 1)
            if sequence.cached < len(tokens) - 2:
                sequence.reuse(len(tokens) - 1)
        new = sequence.tokens[sequence.cached : sequence.cached + CHUNK]
        if max(new) >= engine.network.config.vocab:
            raise NopalError("the draft model lacks one of these tokens")
        sequence.grow(len(new))
        engine.scheduler.step.prepare_alone(self._program, new, sequence)
        self.timely = len(new) <= 2 and not engine.weights.filling
        logits: Floats = engine.scheduler.step.results()[0][0]
        sequence.advance(len(new))
        if sequence.cached < len(tokens):
            return None  # a long prompt takes it several steps, so that it stalls nobody
        if not drafts and sequence.layout.state_bytes:  # to come back to, if a guess is wrong
            sequence.share()
        return logits

    def close(self) -> None:
        if self._sequence is not None:
            self._sequence.release()
        self._sequence = None


class Head(Guesser):
    """It works in the target's own pages. What it writes there, the next step writes again."""

    def __init__(self, engine: Engine, program: Program, vocab: int, cost: StepCost) -> None:
        super().__init__(engine, program, vocab, cost)
        head = engine.network.draft_head
        self._caches = bool(head and head.stores)
        self._states: Floats | None = None  # the target's, from the last token that was right

    def restart(self) -> None:
        super().restart()
        self._states = None

    def observe(self, segment: Segment) -> None:
        self._states = segment.rows(1).copy()

    def accept(self, count: int) -> None:
        self._states = None if self._states is None else self._states[count:]

    def logits(self, target: Sequence, drafts: list[int], most: int) -> Floats | None:
        tokens, step = target.tokens, self._engine.scheduler.step
        if self._states is None or target.written != len(tokens) - 1:
            return None
        if not drafts:
            self._list(tokens)
            self._state = self._states[0]
        # With no cache of its own, every guess stays at the last token that the target has one for.
        position = target.written + len(drafts) if self._caches else target.written - 1
        target.grow(max(0, position + 1 - target.cached))
        axes = [position - sum(span.lag for span in target.spans)] * 3
        given = ffi.new("np_token *", {"row": floats(self._state), "axes": axes, "last": position})
        ids = drafts[-1:] or tokens[-1:]
        step.prepare_alone(
            self._program, ids, target, position=position, tokens=given, adapter=ffi.NULL
        )
        logits, states = step.results()
        self._state = states[0].copy()
        return logits[0]  # type: ignore[no-any-return]
