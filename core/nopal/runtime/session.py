"""A session: a sequence of its own, which each call reuses as far as its prompt agrees."""

import os
from collections.abc import Sequence
from contextlib import suppress
from threading import Event
from typing import NoReturn, Self

from nopal.engine.job import State
from nopal.engine.lora import Lora
from nopal.errors import InputError, NopalError
from nopal.graph.values import Floats
from nopal.runtime import saved
from nopal.runtime.base import Foundation
from nopal.runtime.generation import Generation
from nopal.runtime.prompts import RecentReplies, token_ids
from nopal.runtime.replier import Replier
from nopal.runtime.request import Request


class Session(Replier):
    """Made by `Model.session`. `chat` and `generate` take the whole prompt each time."""

    def __init__(self, base: Foundation, lora: Lora | None) -> None:
        self._base = base
        self._scheduler = base.engine.scheduler
        self._sequence = base.engine.sequence(lora)
        self._replies = RecentReplies(2 * base.prompter.context)
        super().__init__(base.prompter, base.sight, self._replies)

    @property
    def tokens(self) -> list[int]:
        """The tokens in the cache."""
        sequence, scheduler = self._sequence, self._scheduler
        if sequence.closed or scheduler.closed:
            return []
        return scheduler.call(lambda: sequence.tokens[:])

    def eval(
        self, ids: Sequence[int], *, all_logits: bool = False, cancel: Event | None = None
    ) -> Floats:
        """Append tokens. Return the logits after the last, or with `all_logits` after each."""
        checked = token_ids(ids, "ids", self._prompter.vocab, self._prompter.context)
        self._check_open()
        engine = self._base.engine
        (logits,) = engine.evaluate(self._sequence, checked, all_rows=all_logits, cancel=cancel)
        return logits if all_logits else logits[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens and their cache to a file, for `Model.load_session`."""
        self._check_open()
        saved.save(path, self._base, self._sequence, self._replies.replies)

    def reset(self) -> None:
        """Forget everything."""
        self._check_open()
        self._empty(NopalError("a later call reset this session before the reply was finished"))
        self._replies.replies = {}

    def close(self) -> None:
        """Free the cache. A call in progress raises an error."""
        self._sequence.closed = True
        with suppress(NopalError):  # the model is closed, and has freed it
            self._empty(NopalError("this session is closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("a session cannot be pickled or copied; save it, or pickle its model")

    def _load(self, path: object) -> None:
        self._replies.replies = saved.load(path, self._base, self._sequence)

    def _empty(self, error: NopalError) -> None:
        planner = self._scheduler.planner

        def empty() -> None:
            if job := planner.users.get(self._sequence):
                planner.set_state(job, State.FINISHED, error)
            self._sequence.clear()

        self._scheduler.call(empty)

    def _request(self, generation: Generation) -> Request:
        self._check_open()
        drafter = self._base.drafter()
        return Request(generation, self._scheduler, self._sequence, drafter, lasting=True)

    def _check_open(self) -> None:
        self._scheduler.check_open()
        if self._sequence.closed:
            raise NopalError("this session is closed")
