"""Find whole tokens in text, in a time that does not grow with their number."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator


class Spellings:
    def __init__(self, spellings: Iterable[str]) -> None:
        self._all = frozenset(spellings)
        self._sorted = sorted(self._all)
        self._longest = max(map(len, self._all), default=0)
        lengths: dict[str, set[int]] = {}
        for spelling in self._all:
            lengths.setdefault(spelling[0], set()).add(len(spelling))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._first = re.compile(f"[{re.escape(''.join(lengths))}]" if lengths else r"\Z.")

    def split(self, text: str) -> list[str]:
        """Text and spellings in turn, starting and ending with text. The longest match wins."""
        parts: list[str] = []
        done = 0
        for start, spelling in self._matches(text) if self._all else ():
            if start >= done:
                parts += text[done:start], spelling
                done = start + len(spelling)
        return [*parts, text[done:]]

    def starts(self, text: str) -> list[int]:
        """Where a spelling starts, or would if the right text followed; overlaps included."""
        found = {start for start, _ in self._matches(text)}
        text = text.rstrip()
        for match in self._first.finditer(text, max(0, len(text) - self._longest)):
            tail = text[match.start() :]
            at = bisect_left(self._sorted, tail)
            if at < len(self._sorted) and self._sorted[at].startswith(tail):
                found.add(match.start())
        return sorted(found)

    def _matches(self, text: str) -> Iterator[tuple[int, str]]:
        for match in self._first.finditer(text):
            start = match.start()
            for length in self._lengths[match[0]]:
                if (candidate := text[start : start + length]) in self._all:
                    yield start, candidate
                    break
