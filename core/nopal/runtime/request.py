"""Feed a generation with logits from a cache."""

from time import perf_counter

from nopal.errors import CancelledError
from nopal.runtime.cache import Cache, Cancel
from nopal.runtime.generation import Generation
from nopal.runtime.reply import Piece, Reply


class Request:
    def __init__(self, generation: Generation, cache: Cache, own: bool) -> None:
        self.generation = generation
        self.cancel = Cancel(generation.settings.cancel)
        self._cache = cache
        self._own = own
        self._ids: list[int] | None = None

    def complete(self) -> Reply:
        while self.advance() is not None:
            pass
        return self.generation.reply()

    def advance(self) -> Piece | None:
        """The next piece, or None after the last."""
        generation = self.generation
        try:
            while not generation.done and not generation.has_piece:
                self._step()
        except BaseException as error:
            self.abandon()
            if not (isinstance(error, CancelledError) and self.cancel.is_set()):
                raise
        if generation.done:
            self.abandon()
        return generation.piece()

    def abandon(self) -> None:
        self.generation.finish("cancelled")
        if self._own:
            self._cache.close()

    def _step(self) -> None:
        cancel, ids, work = self.cancel, self.generation.ids, self.generation.work
        start, first = perf_counter(), self._ids is None
        if ids is self._ids:
            logits = self._cache.run(cancel, lambda s: s.eval(ids[-1:], cancel=cancel), first=False)
        else:
            logits, reused = self._cache.run(cancel, lambda s: s.resume(ids, cancel), first=first)
            if first:
                work.cached_tokens, work.prefill_seconds = reused, perf_counter() - start
        self._ids = ids
        self.generation.take(logits)
        if first:
            work.first_token_seconds += perf_counter() - start
        else:
            work.decode_seconds += perf_counter() - start
            work.decode_steps += 1
