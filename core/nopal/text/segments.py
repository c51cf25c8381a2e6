"""From a text between control tokens to ids: added tokens, the space prefix, then an Encoder."""

from collections.abc import Iterator

from nopal.files import ModelFile
from nopal.files.types import USER_DEFINED
from nopal.text.added_tokens import AddedTokens, Edges
from nopal.text.building import building
from nopal.text.encoder import Encoder
from nopal.text.normalization import Normalization
from nopal.text.pre_tokenizers import PreTokenizer
from nopal.text.vocabulary import (
    BYTE_BPE,
    SENTENCEPIECE,
    SPACE,
    SPACED_BPE,
    UNIGRAM,
    WORDPIECE,
    Vocabulary,
)

_SCHEMES = ("first", "always", "never")


class Segmenter:
    """It takes the steps in transformers' order.

    1. Added tokens that are listed as raw are found.
    2. The text between them is normalized, and the other added tokens are found in that.
    3. With a `prepend_scheme`, each text that is left gets a space if it has none: "always", or
       only the "first". Without a scheme, the space is part of step 2, as in SentencePiece.
    """

    def __init__(
        self,
        file: ModelFile,
        vocabulary: Vocabulary,
        pre: PreTokenizer | None,
        edges: Edges,
        space_prefix: bool,
    ) -> None:
        self._vocabulary, self._pre, self._edges = vocabulary, pre, edges
        self._spaced = vocabulary.kind in (SENTENCEPIECE, SPACED_BPE)
        usual = space_prefix and vocabulary.kind in (SENTENCEPIECE, UNIGRAM)
        self.space_prefix = vocabulary.kind == WORDPIECE or (
            vocabulary.kind != BYTE_BPE and file.get("tokenizer.ggml.add_space_prefix", bool, usual)
        )
        self._prefix = " " if self._spaced and self.space_prefix else ""
        self._scheme = file.get("tokenizer.ggml.prepend_scheme", str, None)
        if self._scheme not in (None, *_SCHEMES):
            raise vocabulary.error("prepend_scheme", f"must be one of {', '.join(_SCHEMES)}")
        self._rules = Normalization(file)
        self._raw_ids = vocabulary.listed(file, "raw_token_ids")
        self._normalized_ids = vocabulary.listed(file, "normalized_token_ids")
        self._encoder: Encoder | None = None

    def encoder(self) -> Encoder:
        if self._encoder is None:
            with building:
                if self._encoder is None:
                    self._encoder = self._build()
        return self._encoder

    def split(self, text: str, *, first: bool, joined: bool, chat: bool) -> Iterator[str | int]:
        """Added tokens' ids and texts for the encoder.

        The text is the `first` of all, or `joined` to ids before it, or else follows a marker. In
        a `chat`, a space that is already there is the prefix.
        """
        self.encoder()
        prefix = "" if joined else self._prefix
        for part in self._raw.split(text.replace(SPACE, " ") if self._spaced else text):
            if isinstance(part, str) and chat and part.startswith(" "):
                prefix = ""
            for segment in self._other_tokens(part, prefix):
                wanted = self._scheme == "always" or (self._scheme == "first" and first)
                if isinstance(segment, str) and wanted and not segment.startswith(" "):
                    segment = prefix + segment
                yield segment
                first, prefix = False, self._prefix

    def _other_tokens(self, part: str | int, prefix: str) -> Iterator[str | int]:
        if isinstance(part, int):
            return iter([part])
        return self._others.split(self._normalized(part, prefix))

    def _normalized(self, text: str, prefix: str) -> str:
        if self._normalizer is not None:
            return str(self._normalizer.normalize_str(text))
        return (prefix + text).replace(" ", SPACE) if self._spaced and not self._scheme else text

    def _build(self) -> Encoder:
        from nopal.text.bpe import BytePairs
        from nopal.text.word_pieces import Unigrams, WordPieces

        vocabulary = self._vocabulary
        added = {id: word for word, id in vocabulary.of_type(USER_DEFINED).items()}
        encoder: Encoder
        if vocabulary.kind == WORDPIECE:
            encoder = WordPieces(vocabulary, self._rules)
            added = {id: word.removeprefix(SPACE) for id, word in added.items()}
        elif vocabulary.kind == UNIGRAM:
            encoder = Unigrams(vocabulary, self._rules, self.space_prefix)
        else:
            missed = self._edges.single_word | (self._normalized_ids if self._spaced else set())
            encoder = BytePairs(vocabulary, self._pre, missed.intersection(added))
        if self._spaced:
            added = {id: word.replace(SPACE, " ") for id, word in added.items()}
        raw = {added.pop(id): id for id in sorted(self._raw_ids.intersection(added), reverse=True)}
        # The encoder normalizes a window at a time, so it is done here only if it can matter.
        is_nfc = self._pre is not None and self._pre.normalize == "NFC"
        matters = any(not (is_nfc and word.isascii()) for word in added.values())
        self._normalizer = encoder.normalizer if matters else None
        others = {
            self._normalized(word, self._prefix if id in self._normalized_ids else ""): id
            for id, word in added.items()
        }
        self._raw, self._others = AddedTokens(raw, self._edges), AddedTokens(others, self._edges)
        return encoder
