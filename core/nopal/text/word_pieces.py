"""The vocabularies of encoders, which need no merges: WordPiece and Unigram."""

from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from nopal.files.types import NORMAL
from nopal.text.encoder import Encoder
from nopal.text.normalization import Normalization
from nopal.text.vocabulary import SPACE, Vocabulary

MAX_WORD_CHARS = 100  # a longer word is the unknown token, as in BERT
_UNKNOWN = "no such token"  # words have no spaces, so no text is this


class WordPieces(Encoder):
    """GGUF has ▁ before the start of a word, where the library has ## before the rest."""

    def __init__(self, vocabulary: Vocabulary, rules: Normalization) -> None:
        words: dict[str, Any] = {
            word[1:] if word[0] == SPACE != word else f"##{word}": id
            for word, id in vocabulary.of_type(NORMAL).items()
        }
        words[_UNKNOWN] = vocabulary.unknown
        self._whole = tokenizers.Tokenizer(
            models.WordPiece(
                words,
                unk_token=_UNKNOWN,
                max_input_chars_per_word=MAX_WORD_CHARS,
            )
        )
        self._whole.normalizer = self.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=rules.split_ideographs,
            strip_accents=rules.strip_accents,
            lowercase=rules.lowercase,
        )
        self._whole.pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    def whole(self) -> Any:
        return self._whole


class Unigrams(Encoder):
    """SentencePiece's other model, which takes the likeliest way to cut each word."""

    def __init__(self, vocabulary: Vocabulary, rules: Normalization, prefix: bool) -> None:
        if vocabulary.scores is None:
            raise vocabulary.error("scores", "is missing, and a Unigram vocabulary needs it")
        scored = list(zip(vocabulary.tokens, vocabulary.scores.tolist(), strict=True))
        for id in np.flatnonzero(~vocabulary.has_type(NORMAL)).tolist():
            scored[id] = (f"{_UNKNOWN} {id}", 0.0)
        self._whole = tokenizers.Tokenizer(models.Unigram(scored, vocabulary.unknown, False))
        if rules.character_map:
            self._whole.normalizer = self.normalizer = normalizers.Precompiled(rules.character_map)
        steps: list[Any] = [pre_tokenizers.WhitespaceSplit()] if rules.squeeze_spaces else []
        steps.append(pre_tokenizers.Metaspace(prepend_scheme="always" if prefix else "never"))
        self._whole.pre_tokenizer = pre_tokenizers.Sequence(steps)

    def whole(self) -> Any:
        return self._whole
