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
        self._first = re.compile(_any_of(lengths))
        alone = (spelling for spelling in self._all if len(spelling) == 1)
        seconds = _any_of({spelling[1:2] for spelling in self._all})
        self._opening = re.compile(f"{_any_of(lengths)}(?:(?={seconds})|(?<={_any_of(alone)}))")

    def split(self, text: str) -> list[str]:
        """Text and spellings in turn, starting and ending with text."""
        parts: list[str] = []
        done = 0
        for start, spelling in self.find(text):
            parts += text[done:start], spelling
            done = start + len(spelling)
        return [*parts, text[done:]]

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Each spelling and where it starts. The first match wins, and then the longest."""
        done = 0
        while self._all and (match := self._opening.search(text, done)):
            spelling = self._longest_at(text, match.start())
            done = match.start() + (len(spelling) or 1)
            if spelling:
                yield match.start(), spelling

    def starts(self, text: str) -> list[int]:
        """Where a spelling starts, or would if the right text followed; overlaps included."""
        openings = (match.start() for match in self._opening.finditer(text))
        found = {start for start in openings if self._longest_at(text, start)}
        text = text.rstrip()
        for match in self._first.finditer(text, max(0, len(text) - self._longest)):
            tail = text[match.start() :]
            at = bisect_left(self._sorted, tail)
            if at < len(self._sorted) and self._sorted[at].startswith(tail):
                found.add(match.start())
        return sorted(found)

    def _longest_at(self, text: str, start: int) -> str:
        for length in self._lengths[text[start]]:
            if (candidate := text[start : start + length]) in self._all:
                return candidate
        return ""


def _any_of(chars: Iterable[str]) -> str:
    listed = re.escape("".join(chars))
    return f"[{listed}]" if listed else r"[^\s\S]"
