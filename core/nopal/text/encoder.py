"""Plain text to ids, with the `tokenizers` library. Nothing here makes a control token."""

from abc import ABC, abstractmethod
from typing import Any

WINDOW = 1 << 13  # characters
MARGIN = 64  # tokens at the end of a window, which the text after it may change
_OPEN_WORDS = 3  # likewise: a pattern may cut a word short, and cut what is left in two
_TRIES = 8
_TAIL = 128  # characters: more than WordPiece allows a word


class Encoder(ABC):
    """Gives long text to the library a window at a time.

    The library holds the GIL, takes over 100 bytes a character, and is worse than linear on a long
    word outside ASCII. Its batch methods are never called: their threads do not survive fork.
    """

    normalizer: Any = None

    def encode(self, text: str, enough: int) -> list[int]:
        """The ids. It may stop once there are `enough`, and then the last few are not final."""
        library = self._library_for(text)
        ids: list[int] = []
        window, read, size = "", 0, WINDOW
        while len(ids) < enough:
            more = text[read : read + size - len(window)]
            window, read = window + more, read + len(more)
            encoding = library.encode(window)
            found = self._ids(encoding, window)
            if read == len(text) or len(ids) + len(found) >= enough + MARGIN:
                return ids + found
            if cut := _cut(library, encoding, window):
                ids += found[: cut[0]]
                window = window[cut[1] :]
            elif len(found) < 2:  # a run that the normalizer drops, or one unknown word
                shorter = window[: len(window) // 2 - _TAIL] + window[-_TAIL:]
                window = shorter if library.encode(shorter).ids == encoding.ids else window
            size = max(WINDOW, 2 * len(window))
        return ids

    def fewest(self, text: str) -> int:
        """A number of tokens that the text is sure to need."""
        return 0

    @abstractmethod
    def whole(self) -> Any:
        """The library's tokenizer for any text."""

    def _library_for(self, text: str) -> Any:
        return self.whole()

    def _ids(self, encoding: Any, text: str) -> list[int]:
        ids: list[int] = encoding.ids
        return ids


def _cut(library: Any, encoding: Any, window: str) -> tuple[int, int] | None:
    """A token near the window's end, and its character, from which encoding can start afresh."""
    ids = encoding.ids
    last = len(ids) - min(MARGIN, len(ids) // 4 + 1)
    if last < 1:
        return None
    word = min(encoding.token_to_word(last), encoding.token_to_word(len(ids) - 1) - _OPEN_WORDS)
    if word > 0 and (span := encoding.word_to_tokens(word)):
        last = span[0]
    elif window[-WINDOW // 2 :].isspace() and len(window) < 8 * WINDOW:
        return None  # where a run of whitespace is cut depends on its last line break
    for index in range(last, max(last - _TRIES, 0), -1):
        char = encoding.token_to_chars(index)[0]
        if char and library.encode(window[char:]).ids == ids[index:]:
            return index, char
    return None
