"""Plain text to ids, with the `tokenizers` library. Nothing here makes a control token."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property

import tokenizers
from tokenizers import models, pre_tokenizers

from nopal.errors import InputError, PluginError
from nopal.files.types import BYTE, NORMAL, USER_DEFINED
from nopal.text.pre_tokenizers import PreTokenizer
from nopal.text.spellings import Spellings
from nopal.text.vocabulary import SPACE, Vocabulary

_CHUNK = 1 << 14
_WORD_START = re.compile(rf"(?<=[A-Za-z])[ {SPACE}](?=[A-Za-z])")
_ACROSS_WORDS = re.compile(rf"[A-Za-z][Ġ{SPACE}]")
_MISSING = "no such token"  # spaces are respelt before the library sees them, so no text is this


class Encoder:
    """It never calls the library's batch methods, whose thread pool does not survive fork."""

    def __init__(self, vocabulary: Vocabulary, pre: PreTokenizer | None) -> None:
        self._vocabulary = vocabulary
        self._form = pre.normalize if pre else None
        self._added = {
            self._respell(token): id for token, id in vocabulary.of_type(USER_DEFINED).items()
        }
        self._added_spellings = Spellings(self._added)
        self._missing = len(vocabulary.tokens)
        words = vocabulary.of_type(NORMAL)
        words.pop(_MISSING, None)
        merges = vocabulary.merges(words)
        words |= vocabulary.of_type(BYTE) if vocabulary.sentencepiece else {}
        words[_MISSING] = self._missing
        self._library = tokenizers.Tokenizer(
            models.BPE(
                words,
                merges,
                unk_token=_MISSING,
                fuse_unk=True,
                byte_fallback=vocabulary.sentencepiece,
                ignore_merges=pre is not None and pre.ignore_merges,
            )
        )
        if pre is not None:
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            steps = [*map(_splitter, pre.patterns), as_bytes]
            self._library.pre_tokenizer = pre_tokenizers.Sequence(steps)

    def encode(self, text: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._added_spellings.split(self._respell(text))):
            if index % 2:
                ids.append(self._added[part])
            elif part:
                for chunk in self._chunks(part):
                    ids += self._merge(chunk)
        return ids

    def _respell(self, text: str) -> str:
        if self._vocabulary.sentencepiece:
            return text.replace(" ", SPACE)
        return unicodedata.normalize(self._form, text) if self._form else text

    def _chunks(self, text: str) -> Iterator[str]:
        """Cut long text between words: the library holds the GIL, and over 100 bytes a byte."""
        start = 0
        while (cut := _WORD_START.search(text, start + _CHUNK)) and self._words_stand_alone:
            if cut[0] == SPACE and not self._vocabulary.sentencepiece:
                break
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    @cached_property
    def _words_stand_alone(self) -> bool:
        return not any(map(_ACROSS_WORDS.search, self._vocabulary.tokens))

    def _merge(self, text: str) -> list[int]:
        encoding = self._library.encode(text)
        ids: list[int] = encoding.ids
        if self._missing not in ids:
            return ids
        unknown = self._vocabulary.unknown
        if self._vocabulary.sentencepiece and unknown not in (None, *self._vocabulary.ends):
            return [unknown if id == self._missing and unknown is not None else id for id in ids]
        char = text[encoding.offsets[ids.index(self._missing)][0]]
        raise InputError(
            f"the model's vocabulary cannot spell {char!r} (U+{ord(char):04X}); remove it"
        )


def _splitter(pattern: str) -> object:
    try:
        return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    except Exception as error:  # the library has no narrower type
        raise PluginError(f"hook 'tokenizer': the pattern {pattern!r} is bad: {error}") from error
