"""Text with control tokens in it, so that one search finds markers of either kind.

A control token is written as two lone surrogates, which no input and no decoded text can hold. A
marker that the vocabulary lacks, or types as a word, is just its spelling.
"""

import re
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache

from nopal.text.tokenizer import Marker, Tokenizer

_MARK = re.compile("([\ud800-\udbff][\udc00-\udfff])")
_WORD = re.compile(r"[\ud800-\udbff][\udc00-\udfff]|[^\s\ud800-\udfff]+")


def mark(id: int) -> str:
    return chr(0xD800 + (id >> 10)) + chr(0xDC00 + (id & 0x3FF))


def marked(tokenizer: Tokenizer, spelling: str) -> str:
    parts = tokenizer._split(spelling) if spelling else []
    return "".join(p if isinstance(p, str) else mark(tokenizer._marker_id(p)) for p in parts)


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def spelt(tokenizer: Tokenizer, text: str) -> str:
    return "".join(run if isinstance(run, str) else tokenizer.token(run) for run in runs(text))


@lru_cache(maxsize=1024)
def words(text: str) -> tuple[str, ...]:
    """The control tokens, and the runs of text between them and whitespace."""
    return tuple(_WORD.findall(text))


def runs(text: str) -> list[str | int]:
    """The texts and the ids of the control tokens, in order."""
    return [
        (ord(run[0]) - 0xD800 << 10) + ord(run[1]) - 0xDC00 if index % 2 else run
        for index, run in enumerate(_MARK.split(text))
        if run
    ]


def ids_in(*texts: str) -> frozenset[int]:
    return frozenset(run for text in texts for run in runs(text) if isinstance(run, int))


def as_parts(tokenizer: Tokenizer, text: str) -> list[str | Marker]:
    return [run if isinstance(run, str) else Marker(tokenizer.token(run)) for run in runs(text)]


def to_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text from the middle of a reply."""
    return tokenizer._ids([[], *as_parts(tokenizer, text)])


def from_ids(tokenizer: Tokenizer, ids: Iterable[int], shown: Container[int]) -> str:
    """The text of the ids, with only the control tokens that are `shown`."""
    decoder = tokenizer.decoder(strip_prefix=False)
    return "".join(mark(id) if id in shown else decoder.push(id) for id in ids) + decoder.flush()


def compact(text: str) -> str:
    return "".join(text.split())


def first(text: str, start: int, markers: Sequence[str]) -> tuple[int, str]:
    """Where the first marker is, and which. Failing that, where one may be starting, or the end."""
    at, found = len(text), ""
    for marker in markers:
        if 0 <= (place := text.find(marker, start, at + len(marker) - 1)) < at:
            at, found = place, marker
    for marker in markers:
        place = text.find(marker[0], max(start, len(text) - len(marker) + 1), at)
        while place >= 0 and not marker.startswith(text[place:]):
            place = text.find(marker[0], place + 1, at)
        if place >= 0 and not found:
            at = place
    return at, found
