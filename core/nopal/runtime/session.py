"""A session: one KV cache, which each call reuses as far as its prompt agrees."""

from collections.abc import Sequence
from threading import Event
from typing import NoReturn, Self

from nopal.errors import InputError
from nopal.graph.values import Floats
from nopal.runtime.cache import Cache, Cancel
from nopal.runtime.generation import Generation
from nopal.runtime.prompts import Memory, Prompter, token_ids
from nopal.runtime.replier import Replier
from nopal.runtime.request import Request


class Session(Replier):
    """Made by `Model.session`. `chat` and `generate` take the whole prompt each time."""

    def __init__(self, prompter: Prompter, cache: Cache) -> None:
        super().__init__(prompter, Memory(2 * prompter.context))
        self._cache = cache

    @property
    def tokens(self) -> list[int]:
        """The tokens in the cache."""
        return self._cache.tokens

    def eval(
        self, ids: Sequence[int], *, all_logits: bool = False, cancel: Event | None = None
    ) -> Floats:
        """Append tokens. Return the logits after the last, or with `all_logits` after each."""
        checked = token_ids(ids, "ids", self._prompter.vocab, self._prompter.context)
        call = Cancel(cancel)
        return self._cache.run(call, lambda s: s.eval(checked, all_logits=all_logits, cancel=call))

    def reset(self) -> None:
        """Forget everything."""
        self._cache.run(Cancel(), lambda sequence: sequence.truncate(0))
        self._memory = Memory(2 * self._prompter.context)

    def close(self) -> None:
        """Free the cache. A call in progress raises an error."""
        self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("a session cannot be pickled or copied; pickle its model instead")

    def _request(self, generation: Generation) -> Request:
        self._cache.check_open()
        return Request(generation, self._cache, own=False)
