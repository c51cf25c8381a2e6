"""A model's KV pages and recurrent states: their memory, and the prefix cache that finds them.

Python's reference counts say when a page is free. A sequence holds those that it reads, the pool
holds the most recently used, and the index is weak. No weak reference has a callback, so a page
that a caller drops runs no Python code.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from math import inf
from weakref import ref

from nopal.engine import memory
from nopal.engine.native import ffi, lib

MARGIN = 48 << 20  # left for Python, the sampler and the replies
_CREDIT = 8 << 20  # what may be taken before the system is asked again
_MOST_KEPT = 4096  # pages, since each is a mapping of its own and the system limits those

Tokens = tuple[int, ...]


class Page:
    """One table's keys and values for up to NP_PAGE tokens, or a recurrent state."""

    __slots__ = ("__weakref__", "indexed", "memory", "size")

    def __init__(self, size: int, purpose: str) -> None:
        self.memory = memory.allocate(size, purpose)
        self.size = size
        self.indexed = False


class PagePool:
    """`budget` caps the pages that are only kept, and `limit` all of them."""

    def __init__(self, budget: int, limit: float = inf) -> None:
        self.budget = budget
        self.limit = limit
        self._pages: list[ref[Page]] = []
        self._prune_at = 64
        self._credit: float = 0
        self.clear()

    def clear(self) -> None:
        """Empty the prefix cache."""
        self.kept: OrderedDict[Page, None] = OrderedDict()  # the least recently used first
        self._kept_bytes = 0
        self._index: dict[Hashable, dict[Tokens, tuple[ref[Page], Tokens]]] = {}

    def close(self) -> None:
        self.clear()
        for page in self._live():
            ffi.release(page.memory)

    @property
    def used(self) -> int:
        return sum(page.size for page in self._live())

    def room(self, wanted: int, paged: bool = True) -> float:
        """The bytes that are free, or any number from `wanted` up if that many are."""
        free = self._credit
        if wanted > free:
            available = memory.available()
            free = inf if available is None else available - MARGIN
            self._credit = min(free, _CREDIT)
        return min(free, self.limit - self.used) if paged and self.limit < inf else free

    def reserve(self, size: int, purpose: str, paged: bool = True) -> None:
        """Count memory that is about to be used, and evict what is in its way."""
        while (free := self.room(size, paged)) < size:
            if not self.kept:
                raise memory.refusal(size, free, purpose)
            self.evict(size - free)
        self._credit -= size

    def new(self, size: int, purpose: str) -> Page:
        self.reserve(size, purpose)
        page = Page(size, purpose)
        lib.np_touch(page.memory, size)
        self._pages.append(ref(page))
        if len(self._pages) > self._prune_at:
            self.prune()
        return page

    def copy(self, page: Page | None, purpose: str) -> Page | None:
        if page is None:
            return None
        ffi.memmove((copy := self.new(page.size, purpose)).memory, page.memory, page.size)
        return copy

    def publish(self, page: Page, parent: Hashable, key: Tokens, tokens: Tokens) -> None:
        """Offer the page's `tokens` to prompts that go on from `parent` with all of `key`."""
        entries = self._index.setdefault(parent, {})
        other, covered = entries.get(key, (None, ()))
        if other and covered[: len(tokens)] == tokens and (same := other()):
            self.keep([same] if same in self.kept else [])
        else:
            entries[key], page.indexed = (ref(page), tokens), True

    def find(self, parent: Hashable, tokens: Tokens) -> tuple[Page | None, Tokens]:
        """The page with the longest key that these tokens start with, and what it offers."""
        if entries := self._index.get(parent):
            for length in range(len(tokens), 0, -1):
                if (entry := entries.get(tokens[:length])) and (page := entry[0]()):
                    return page, entry[1]
        return None, ()

    def keep(self, pages: Iterable[Page], *, recent: bool = True) -> None:
        """Hold published pages for later requests. Of these, the last is the last to go."""
        for page in pages:
            if page.indexed and (recent or page not in self.kept):
                self._kept_bytes += 0 if page in self.kept else page.size
                self.kept[page] = None
                self.kept.move_to_end(page, last=recent)
        self.evict(self._kept_bytes - self.budget)

    def evict(self, size: float) -> None:
        """Drop at least this much of what is kept, or all of it."""
        target = self._kept_bytes - size
        while self.kept and (self._kept_bytes > target or len(self.kept) > _MOST_KEPT):
            self._kept_bytes -= self.kept.popitem(last=False)[0].size

    def _live(self) -> list[Page]:
        return [page for each in self._pages if (page := each())]

    def prune(self) -> None:
        """Forget the pages that are gone, and their tokens."""
        self._pages = [each for each in self._pages if each()]
        self._prune_at = 2 * len(self._pages) + 64
        for parent, entries in list(self._index.items()):
            self._index[parent] = {key: entry for key, entry in entries.items() if entry[0]()}
            if not self._index[parent]:
                del self._index[parent]
