"""All of a model's KV pages and recurrent states: their memory, and how a prefix finds them.

Python's own reference counts say when a page is free. A sequence holds those that it reads, and the
pool holds the most recently used, within its budget. The index is weak. So an interrupt or a
dropped stream cannot leak a page.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from itertools import islice
from math import inf
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

from nopal.engine import memory, system
from nopal.engine.native import ffi, lib

MARGIN = 48 << 20  # left for Python, the sampler and the replies
_CREDIT = 8 << 20  # what may be taken before the system is asked again
_MOST_KEPT = 4096  # pages, since each is a mapping of its own and the system limits those
_MOST_COMPARED = 64

Shelf = WeakValueDictionary[tuple[int, ...], "Page"]


class Page:
    """One table's keys and values for up to NP_PAGE tokens, or a state after that many.

    What it holds for `tokens` never changes. Only its `writer` may add more after them.
    """

    __slots__ = ("__weakref__", "memory", "shelf", "size", "tokens", "writer")

    def __init__(self, size: int, purpose: str) -> None:
        self.memory = memory.allocate(size, purpose)
        self.size = size
        self.tokens: tuple[int, ...] = ()
        self.shelf: Shelf | None = None
        self.writer: ref[Any] | None = None


class PagePool:
    """Only the scheduler's driver uses it. `limit` caps the pages, below what the system allows."""

    def __init__(self, budget: int, limit: float = inf) -> None:
        self.budget = budget
        self.limit = limit
        self.kept: OrderedDict[Page, None] = OrderedDict()  # the least recently used first
        self._kept_bytes = 0
        self._live: dict[int, WeakSet[Page]] = {}  # by size
        self._shelves: WeakValueDictionary[Hashable, Shelf] = WeakValueDictionary()
        self._credit: float = 0

    @property
    def used(self) -> int:
        return sum(size * len(pages) for size, pages in list(self._live.items()))

    def system_room(self, wanted: int) -> float:
        """The bytes that are free, or any number from `wanted` up if that many are."""
        if wanted <= self._credit:
            return self._credit
        available = system.available_memory()
        free = inf if available is None else available - MARGIN
        self._credit = min(free, _CREDIT)
        return free

    def room(self, wanted: int) -> float:
        """The same, for pages."""
        return min(self.system_room(wanted), self.limit - self.used)

    def charge(self, size: int, purpose: str) -> None:
        """Count memory that is about to be used."""
        if (free := self.system_room(size)) < size:
            raise memory.refusal(size, free, purpose)
        self._credit -= size

    def give_up(self, size: float) -> bool:
        """Drop about this much of what is kept. Return whether there was any."""
        had_any = bool(self.kept)
        self._trim(self._kept_bytes - size)
        return had_any

    def new(self, size: int, purpose: str) -> Page:
        while (free := self.room(size)) < size:
            if not self.give_up(size - free):
                raise memory.refusal(size, free, purpose)
        self._credit -= size
        page = Page(size, purpose)
        lib.np_touch(page.memory, size)
        self._live.setdefault(size, WeakSet()).add(page)
        return page

    def publish(self, page: Page, place: Hashable, tokens: tuple[int, ...]) -> None:
        """Let others find the page. `place` stands for its table and all that comes before it."""
        self.withdraw(page)
        page.tokens = tokens
        page.shelf = self._shelves.setdefault((place, tokens[0]), WeakValueDictionary())
        self.bring_forward(page)

    def bring_forward(self, page: Page) -> None:
        """Make a published page the first to be found, in place of any with the same tokens."""
        if page.shelf is None:
            return
        twin = page.shelf.pop(page.tokens, page)
        page.shelf[page.tokens] = page
        if twin is not page and twin in self.kept:
            del self.kept[twin]  # nothing could find it any more
            self._kept_bytes -= twin.size

    def withdraw(self, page: Page) -> None:
        if page.shelf is not None and page.shelf.get(page.tokens) is page:
            del page.shelf[page.tokens]
        page.shelf = None

    def find(self, place: Hashable, tokens: tuple[int, ...]) -> list[Page]:
        """The page of just these tokens, or else the latest that start as they do."""
        if (shelf := self._shelves.get((place, tokens[0]))) is None:
            return []
        if (page := shelf.get(tokens)) is not None:
            return [page]
        latest = (each() for each in islice(reversed(shelf.valuerefs()), _MOST_COMPARED))
        return [page for page in latest if page is not None]

    def keep(self, pages: Iterable[Page], *, recent: bool = True) -> None:
        """Hold published pages for later requests. Of these, the last is the last to go."""
        for page in pages:
            if page.shelf is not None and page.shelf.get(page.tokens) is page:
                known = page in self.kept
                self._kept_bytes += 0 if known else page.size
                self.kept[page] = None
                if recent or not known:
                    self.kept.move_to_end(page, last=recent)
        self._trim(self.budget)

    def close(self) -> None:
        self.kept.clear()
        for pages in list(self._live.values()):
            for page in list(pages):
                ffi.release(page.memory)

    def _trim(self, size: float) -> None:
        while self.kept and (self._kept_bytes > size or len(self.kept) > _MOST_KEPT):
            self._kept_bytes -= self.kept.popitem(last=False)[0].size
        if not self.kept:
            self._kept_bytes = 0  # in case an interrupt came between a change and its count
