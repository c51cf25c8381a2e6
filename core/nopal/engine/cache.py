"""A KV cache, in pages, so that its memory follows the tokens in it."""

from typing import Any

from nopal.engine.memory import allocate, require
from nopal.engine.native import ffi, lib


class Pages:
    """A page table for C. Holding it keeps its pages alive, whatever happens to the cache."""

    def __init__(self, memory: list[Any]) -> None:
        self.memory = memory
        self.table = ffi.new("uint8_t *[]", memory)


class Cache:
    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._pages = Pages([])

    @property
    def nbytes(self) -> int:
        return len(self._pages.memory) * self._page_bytes

    def require(self, tokens: int) -> None:
        """Fail now, rather than after minutes of prefill, if this many tokens cannot fit."""
        if (more := _pages_for(tokens) - len(self._pages.memory)) > 1:
            require(more * self._page_bytes, _purpose(tokens))

    def grow(self, tokens: int) -> Pages:
        pages = self._pages
        if (more := _pages_for(tokens) - len(pages.memory)) > 0:
            added = [allocate(self._page_bytes, _purpose(tokens)) for _ in range(more)]
            self._pages = pages = Pages(pages.memory + added)
        return pages

    def shrink(self, tokens: int) -> None:
        if _pages_for(tokens) < len(self._pages.memory):
            self._pages = Pages(self._pages.memory[: _pages_for(tokens)])


def _purpose(tokens: int) -> str:
    return f"growing the KV cache to {tokens} tokens"


def _pages_for(tokens: int) -> int:
    return int(-(-tokens // lib.NP_PAGE))
