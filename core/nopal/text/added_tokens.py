"""Tokens that are found in text by their whole spelling, before the rest is cut into words."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nopal.text.spellings import Spellings

# Unicode's White_Space. str.strip also takes four control characters.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_WORD = re.compile(r"\w")


@dataclass(frozen=True)
class Edges:
    """The ids that swallow the whitespace on one side, and those that only match a whole word."""

    lstrip: frozenset[int]
    rstrip: frozenset[int]
    single_word: frozenset[int]

    def between(self, before: int | None, text: str, after: int | None) -> str:
        """What is left of a text between these two tokens."""
        text = text.lstrip(WHITESPACE) if before in self.rstrip else text
        return text.rstrip(WHITESPACE) if after in self.lstrip else text


class AddedTokens:
    def __init__(self, ids: Mapping[str, int], edges: Edges) -> None:
        self.ids = {spelling: id for spelling, id in ids.items() if spelling}
        self.spellings = Spellings(self.ids)
        self._edges = edges

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens' ids, and the texts around them that are not empty."""
        done, before = 0, None
        for start, spelling in self.spellings.find(text):
            id, stop = self.ids[spelling], start + len(spelling)
            if id in self._edges.single_word and _WORD.search(
                text[max(start - 1, 0) : start] + text[stop : stop + 1]
            ):
                continue
            if gap := self._edges.between(before, text[done:start], id):
                yield gap
            yield id
            done, before = stop, id
        if rest := self._edges.between(before, text[done:], None):
            yield rest
