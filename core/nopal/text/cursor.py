"""A place in a text that is still being written.

A `Reading` is a generator that yields whenever it needs more text, and returns what it has read. So
a parser is written as if it had the whole reply, and still works token by token.
"""

import re
from collections.abc import Generator
from typing import TypeVar

from nopal.text import marks

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class MalformedError(ValueError):
    """The text is not what is being read."""


class Cursor:
    """`text` has marks, and starts `offset` characters into the reply."""

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text = text
        self.at = self.offset = 0
        self.ended = ended
        self.cut = False  # whether it ended before the model was done

    def drop(self, count: int) -> None:
        """Forget the start of the text, to which nothing will go back."""
        self.text = self.text[count:]
        self.offset += count
        self.at = max(self.at - count, 0)

    def more(self) -> Reading[None]:
        if self.ended:
            raise MalformedError
        yield

    def need(self, count: int) -> Reading[str]:
        """Pass this many characters."""
        while len(self.text) < self.at + count:
            yield from self.more()
        self.at += count
        return self.text[self.at - count : self.at]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Pass a run of characters of one class, which may be empty."""
        start = self.at
        while True:
            self.at = found.end() if (found := characters.match(self.text, self.at)) else self.at
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def space(self) -> Reading[str]:
        """Pass whitespace. Return the character after it, or nothing at the end."""
        yield from self.run(_SPACE)
        return self.text[self.at : self.at + 1]

    def exactly(self, text: str) -> Reading[bool]:
        """Pass this text if it comes next."""
        while not self.text.startswith(text, self.at):
            if self.ended or not text.startswith(self.text[self.at : self.at + len(text)]):
                return False
            yield
        self.at += len(text)
        return True

    def take(self, text: str) -> Reading[bool]:
        """The same, with any whitespace before each word and marker."""
        start = self.at
        for word in marks.words(text):
            yield from self.space()
            if not (yield from self.exactly(word)):
                self.at = start
                return False
        return True

    def sees(self, text: str) -> Reading[bool]:
        """Whether `take` would pass it."""
        start = self.at
        found = yield from self.take(text)
        self.at = start
        return found

    def expect(self, text: str) -> Reading[None]:
        if not (yield from self.take(text)):
            raise MalformedError

    def skip(self, text: str) -> Reading[bool]:
        """Pass as much of this text as there is. Return whether it was all there, or nothing else
        was before the end."""
        for word in marks.words(text):
            if not (yield from self.take(word)):
                if self.ended and word.startswith(self.text[self.at :].strip()):
                    self.at = len(self.text)
                    return True
                return False
        return True

    def until(self, word: str, limit: int) -> Reading[str]:
        """Pass what comes before this word, which must be near."""
        start = self.at
        while (end := self.text.find(word, start, start + limit + len(word))) < 0:
            if len(self.text) >= start + limit + len(word):
                raise MalformedError
            yield from self.more()
        self.at = end
        return self.text[start:end]
