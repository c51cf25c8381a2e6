"""Byte-pair encoding: over bytes cut into words, or over characters as SentencePiece does it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from nopal.errors import InputError, PluginError
from nopal.files.types import BYTE, NORMAL
from nopal.text.building import building
from nopal.text.encoder import Encoder
from nopal.text.pre_tokenizers import PreTokenizer
from nopal.text.vocabulary import SPACE, Vocabulary

MAX_MERGES = 1_000_000
_MISSING = "no such token"  # spaces are respelt before the library sees them, so no text is this
# Text is encoded with tables of its own until they have cost a fraction of the whole table.
_TOKENS_A_CHAR = 16
_MOST_TABLES = 32


class BytePairs(Encoder):
    """The whole table of merges takes up to seconds to build, so the first texts go without it.

    Merges only ever make substrings of a text, so a table of those gives the same ids.
    `also` are added tokens that a text can hold without their being found as such.
    """

    def __init__(
        self, vocabulary: Vocabulary, pre: PreTokenizer | None, also: Iterable[int]
    ) -> None:
        self._vocabulary = vocabulary
        self._pre = pre
        self._splitter = None
        if pre is not None:
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            self._splitter = pre_tokenizers.Sequence([*map(_splitter, pre.patterns), as_bytes])
            self.normalizer = getattr(normalizers, pre.normalize)() if pre.normalize else None
        self._also = _made_by_merges(vocabulary, also)
        self._missing = len(vocabulary.tokens)
        self._spare = {} if pre else vocabulary.of_type(BYTE)
        self._spare[_MISSING] = self._missing
        self._has_scores = _has_scores(vocabulary)
        self._allowance = len(vocabulary.tokens) // _TOKENS_A_CHAR
        self._table_cost = self._allowance // _MOST_TABLES + 1
        self._whole: Any = None

    def encode(self, text: str, enough: int) -> list[int]:
        return super().encode(text if self._pre else text.replace(" ", SPACE), enough)

    def fewest(self, text: str) -> int:
        shrinking = 4 if self.normalizer else 1  # the most characters that compose into one
        return len(text) // (self._vocabulary.longest * shrinking)

    def whole(self) -> Any:
        if self._whole is None:
            with building:
                if self._whole is None:
                    words = self._vocabulary.of_type(NORMAL) | self._also
                    self._whole = self._library(words, self._all_merges(words))
        return self._whole

    def _library_for(self, text: str) -> Any:
        self._allowance -= len(text) + self._table_cost
        if self._allowance < 0 or self._whole is not None:
            return self.whole()
        words = self._words_in(text)
        return self._library(words, self._merges_among(words))

    def _words_in(self, text: str) -> dict[str, int]:
        vocabulary, runs = self._vocabulary, {text}
        if self._splitter is not None:
            text = self.normalizer.normalize_str(text) if self.normalizer else text
            runs = {word for word, _ in self._splitter.pre_tokenize_str(text)}
        ids, types = vocabulary.ids, vocabulary.types
        return {
            word: ids[word]
            for run in runs
            for start in range(len(run))
            for stop in range(start + 1, min(start + vocabulary.longest, len(run)) + 1)
            if (word := run[start:stop]) in ids
            and (types[ids[word]] == NORMAL or word in self._also)
        }

    def _merges_among(self, words: dict[str, int]) -> Iterable[tuple[str, str]]:
        merges = self._vocabulary.merges
        if merges is None:
            return self._by_score(words)
        splits = {" ".join(pair): pair for word in words for pair in self._splits(word, words)}
        return map(splits.__getitem__, filter(splits.__contains__, merges))

    def _all_merges(self, words: dict[str, int]) -> Iterator[tuple[str, str]]:
        """The merges among `words`, best first. They share its strings, to save memory."""
        vocabulary, tokens, id_of = self._vocabulary, self._vocabulary.tokens, words.get
        if vocabulary.merges is None:
            yield from self._by_score(words)
        for merge in vocabulary.merges or ():
            left, _, right = merge.partition(" ")
            first, second = id_of(left), id_of(right)
            if first is None or second is None or left + right not in words:
                vocabulary.check_merges([merge])
            else:
                yield tokens[first], tokens[second]

    def _by_score(self, words: dict[str, int]) -> Iterator[tuple[str, str]]:
        """SentencePiece joins the pair that makes the best token, so every split is a merge."""
        scores, tokens = self._vocabulary.scores, self._vocabulary.tokens
        ids = sorted(words.values())
        if self._has_scores and scores is not None:
            ids = [ids[n] for n in (-scores[ids].astype(float)).argsort(kind="stable").tolist()]
        else:  # they were lost in conversion. Ids follow them, except for runs of spaces
            ids.sort(key=lambda id: not tokens[id].strip(SPACE))
        for id in ids:
            yield from self._splits(tokens[id], words)

    def _splits(self, word: str, words: dict[str, int]) -> list[tuple[str, str]]:
        tokens = self._vocabulary.tokens
        pairs = [
            (words[left], words[right])
            for cut in range(1, len(word))
            if (left := word[:cut]) in words and (right := word[cut:]) in words
        ]
        return [(tokens[left], tokens[right]) for left, right in sorted(pairs)]

    def _library(self, words: dict[str, int], merges: Iterable[tuple[str, str]]) -> Any:
        listed = list(islice(merges, MAX_MERGES + 1))
        if len(listed) > MAX_MERGES:
            raise self._vocabulary.error("tokens", f"need more than {MAX_MERGES} merges, the limit")
        words |= self._spare
        library = tokenizers.Tokenizer(
            models.BPE(
                words,
                listed,
                unk_token=_MISSING,
                fuse_unk=True,
                byte_fallback=self._pre is None,
                ignore_merges=self._pre is not None and self._pre.ignore_merges,
            )
        )
        if self._splitter is not None:
            library.pre_tokenizer = self._splitter
        if self.normalizer is not None:
            library.normalizer = self.normalizer
        return library

    def _ids(self, encoding: Any, text: str) -> list[int]:
        ids: list[int] = encoding.ids
        if self._missing not in ids:
            return ids
        unknown = self._vocabulary.unknown
        if self._pre is None and unknown is not None and unknown not in self._vocabulary.ends:
            return [unknown if id == self._missing else id for id in ids]
        char = text[encoding.offsets[ids.index(self._missing)][0]]
        raise InputError(
            f"the model's vocabulary cannot spell {char!r} (U+{ord(char):04X}); remove it"
        )


def _made_by_merges(vocabulary: Vocabulary, ids: Iterable[int]) -> dict[str, int]:
    words = {vocabulary.tokens[id]: id for id in ids}
    if not words or vocabulary.merges is None:
        return {}
    made = words.keys() & (merge.replace(" ", "") for merge in vocabulary.merges)
    return {word: id for word, id in words.items() if len(word) == 1 or word in made}


def _has_scores(vocabulary: Vocabulary) -> bool:
    if vocabulary.scores is None:
        return False
    scores = vocabulary.scores[vocabulary.has_type(NORMAL)]
    return bool((scores != scores[:1]).any())


def _splitter(pattern: str) -> object:
    try:
        return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    except Exception as error:  # the library has no narrower type
        raise PluginError(f"hook 'tokenizer': the pattern {pattern!r} is bad: {error}") from error
