"""A file's tokens, scores and merges, checked before any library sees them."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.files.types import BYTE, CONTROL, NORMAL, USER_DEFINED

MAX_TOKEN_CHARS = 1024
MAX_VOCABULARY_CHARS = 8 << 20
MAX_MERGES = 1_000_000
SPACE = "▁"

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Converters have often given these the type of ordinary added words, which any text can spell.
_MARKER = re.compile(
    r"<\|\S+\|>|</?s>|<(start|end)_of_turn>|\[/?(INST|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]"
)
# A header names one end token, but most models have several.
_ENDINGS = (
    *("</s>", "<eos>", "<end_of_turn>", "<|end|>", "<|im_end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
)
# Byte-level BPE spells the visible Latin-1 bytes as themselves, and the rest from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + n): bytes([byte]) for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.path = file.path
        model = file.get("tokenizer.ggml.model", str)
        if model not in ("llama", "gpt2"):
            raise self._error(
                "model",
                f"is {model[:80]!r}; 'llama' (SentencePiece) and 'gpt2' (byte BPE) are supported",
            )
        self.sentencepiece = model == "llama"
        self.tokens: tuple[str, ...] = file.get("tokenizer.ggml.tokens", tuple)
        self._check_sizes()
        # Of two tokens with one spelling, the first is the one that text becomes.
        self.ids = dict(zip(self.tokens[::-1], range(len(self.tokens) - 1, -1, -1), strict=True))
        self.bos, self.eos = self._id(file, "bos"), self._id(file, "eos")
        self.unknown = self._id(file, "unknown")
        self.types = self._types(file)
        if self.sentencepiece:  # the ids that SentencePiece gives them by default
            self.bos = self.control_id("<s>") if self.bos is None else self.bos
            self.eos = self.control_id("</s>") if self.eos is None else self.eos
            self.unknown = self.control_id("<unk>") if self.unknown is None else self.unknown
        declared = (self.eos, self._id(file, "eot"), self._id(file, "eom"))
        ends = (*declared, *self._listed_ends(file), *map(self.control_id, _ENDINGS))
        self.ends = frozenset(id for id in ends if id is not None)
        self._scores = self._numbers(file, "scores") if self.sentencepiece else None
        self._merges = () if self.sentencepiece else self._checked_merges(file)

    def is_control(self, id: int) -> bool:
        return self.types[id] not in (NORMAL, USER_DEFINED, BYTE)

    def control_id(self, spelling: str) -> int | None:
        id = self.ids.get(spelling)
        return id if id is not None and self.is_control(id) else None

    def of_type(self, *kinds: int) -> dict[str, int]:
        ids = np.flatnonzero(np.isin(np.frombuffer(self.types, np.uint8), kinds))
        return {self.tokens[id]: id for id in ids[::-1].tolist() if self.tokens[id]}

    def piece(self, id: int) -> bytes:
        token, kind = self.tokens[id], self.types[id]
        if self.is_control(id):
            return b""
        if kind == BYTE:
            return bytes.fromhex(token[3:5])
        if self.sentencepiece:
            return token.replace(SPACE, " ").encode()
        if kind == USER_DEFINED:
            return token.encode()
        return b"".join([_BYTE_OF.get(char) or char.encode() for char in token])

    def merges(self, words: dict[str, int]) -> list[tuple[str, str]]:
        """The merges among `words`, best first. They share its strings, to save memory."""
        merges = []
        for left, right in self._splits(words) if self.sentencepiece else self._listed(words):
            merges.append((self.tokens[left], self.tokens[right]))
            if len(merges) > MAX_MERGES:
                raise self._error("tokens", f"need more than {MAX_MERGES} merges, the limit")
        return merges

    def _listed(self, words: dict[str, int]) -> Iterator[tuple[int, int]]:
        for merge in self._merges:
            left, _, right = merge.partition(" ")
            if left in words and right in words and left + right in words:
                yield words[left], words[right]

    def _splits(self, words: dict[str, int]) -> Iterator[tuple[int, int]]:
        """SentencePiece joins the pair that makes the best token, so every split is a merge."""
        if self._scores is None or len(np.unique(self._scores[list(words.values())])) < 2:
            # The scores were lost in conversion. Ids follow them, except for runs of spaces.
            order = sorted(words, key=lambda word: (not word.strip(SPACE), words[word]))
        else:
            scores = self._scores.tolist()
            order = sorted(words, key=lambda word: (-scores[words[word]], words[word]))
        for word in order:
            yield from sorted(
                (words[word[:cut]], words[word[cut:]])
                for cut in range(1, len(word))
                if word[:cut] in words and word[cut:] in words
            )

    def _error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.path}: tokenizer.ggml.{key} {problem}")

    def _check_sizes(self) -> None:
        if not self.tokens:
            raise self._error("tokens", "is empty")
        if (longest := max(map(len, self.tokens))) > MAX_TOKEN_CHARS:
            problem = f"has a token of {longest} characters; the limit is {MAX_TOKEN_CHARS}"
            raise self._error("tokens", problem)
        if (total := sum(map(len, self.tokens))) > MAX_VOCABULARY_CHARS:
            problem = f"has {total} characters; the limit is {MAX_VOCABULARY_CHARS}"
            raise self._error("tokens", problem)

    def _listed_ends(self, file: ModelFile) -> list[int]:
        """The list that conversion writes for a model with more end tokens than GGUF has keys."""
        ids = file.get("tokenizer.ggml.eos_token_ids", np.ndarray, np.zeros(0, int))
        if ids.dtype.kind not in "iu" or not ((ids >= 0) & (ids < len(self.tokens))).all():
            raise self._error("eos_token_ids", f"must be ids below {len(self.tokens)}")
        return [int(id) for id in np.unique(ids)] if len(ids) else []

    def _id(self, file: ModelFile, name: str) -> int | None:
        id = file.get(f"tokenizer.ggml.{name}_token_id", int, None)
        if id in (None, -1, 0xFFFFFFFF):  # the ways of writing "none"
            return None
        if id not in range(len(self.tokens)):
            problem = f"is {id}, but there are {len(self.tokens)} tokens"
            raise self._error(f"{name}_token_id", problem)
        return id

    def _numbers(self, file: ModelFile, key: str) -> NDArray[Any] | None:
        values = file.get(f"tokenizer.ggml.{key}", np.ndarray, None)
        if values is not None and values.shape != (len(self.tokens),):
            raise self._error(key, f"has {values.size} values for {len(self.tokens)} tokens")
        if values is not None and np.isnan(values).any():
            raise self._error(key, "has a value that is not a number")
        return values

    def _types(self, file: ModelFile) -> bytes:
        given = self._numbers(file, "token_type")
        if given is None:
            types = np.array([self._guess_type(id) for id in range(len(self.tokens))], np.uint8)
        elif given.dtype.kind in "iu" and given.min() >= 0 and given.max() <= BYTE:
            types = given.astype(np.uint8)
        else:
            raise self._error("token_type", "has a value that is not a token type")
        for id in np.flatnonzero(types == USER_DEFINED).tolist():
            if id in (self.bos, self.eos) or _MARKER.fullmatch(self.tokens[id]):
                types[id] = CONTROL
        for id in np.flatnonzero(types == BYTE).tolist():
            if not _BYTE_TOKEN.fullmatch(self.tokens[id]):
                raise self._error("tokens", f"spells the byte token {id} {self.tokens[id]!r}")
        return types.tobytes()

    def _guess_type(self, id: int) -> int:
        if id in (self.bos, self.eos, self.unknown) or _MARKER.fullmatch(self.tokens[id]):
            return CONTROL
        return BYTE if self.sentencepiece and _BYTE_TOKEN.fullmatch(self.tokens[id]) else NORMAL

    def _checked_merges(self, file: ModelFile) -> tuple[str, ...]:
        merges: tuple[str, ...] = file.get("tokenizer.ggml.merges", tuple)
        ids = self.ids
        for merge in merges:
            left, _, right = merge.partition(" ")
            if not (left and right and left in ids and right in ids and left + right in ids):
                raise self._error("merges", f"has {merge[:80]!r}: not two tokens that make a third")
        return merges
