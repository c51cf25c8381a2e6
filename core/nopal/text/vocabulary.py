"""A file's tokens, scores and merges, checked before any library sees them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.files.types import BYTE, CONTROL, NORMAL, USER_DEFINED
from nopal.text.control_tokens import ADDED_MARKER, WORD_MARKER, endings

MAX_TOKEN_CHARS = 1024
MAX_VOCABULARY_CHARS = 8 << 20
SPACE = "▁"
NAMED_TOKENS = "tokenizer.named_tokens."

# The values of tokenizer.ggml.model.
SENTENCEPIECE, BYTE_BPE, SPACED_BPE, WORDPIECE, UNIGRAM = "llama", "gpt2", "gemma4", "bert", "t5"
_KINDS = {
    SENTENCEPIECE: "SentencePiece BPE",
    BYTE_BPE: "byte BPE",
    SPACED_BPE: "BPE over characters",
    WORDPIECE: "WordPiece",
    UNIGRAM: "Unigram",
}
# For a file that does not name its BOS, EOS or unknown token.
_USUAL = {
    SENTENCEPIECE: ("<s>", "</s>", "<unk>"),
    UNIGRAM: ("<s>", "</s>", "<unk>"),
    WORDPIECE: ("[CLS]", "[SEP]", "[UNK]"),
}
_MERGES_CHECKED_AT_LOAD = 2048  # the rest are checked as the whole table is built
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_ENCLOSED = re.compile(r"<.+>|\[.+\]")
# Byte-level BPE spells the visible Latin-1 bytes as themselves, and the rest from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(0x100 + n): bytes([byte]) for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.path = file.path
        self.kind = file.get("tokenizer.ggml.model", str)
        if self.kind not in _KINDS:
            known = ", ".join(f"{name!r} ({what})" for name, what in _KINDS.items())
            raise self.error("model", f"is {self.kind[:80]!r}; {known} are supported")
        self.tokens: tuple[str, ...] = file.get("tokenizer.ggml.tokens", tuple)
        self.longest = self._checked_longest()
        # Of two tokens with one spelling, the first is the one that text becomes.
        self.ids = dict(zip(self.tokens[::-1], range(len(self.tokens) - 1, -1, -1), strict=True))
        self.bos, self.eos, self.unknown = self._roles(file)
        declared = {self.eos, self._id(file, "eot"), self._id(file, "eom")}
        declared |= self.listed(file, "eos_token_ids")
        self.types = self._types(file, {self.bos, *declared} - {None})
        ends = (*declared, *map(self.control_id, endings(self.ids)))
        self.ends = frozenset(id for id in ends if id is not None)
        self.named = self._named(file)
        scored = self.kind in (SENTENCEPIECE, UNIGRAM)
        self.scores = self._numbers(file, "scores") if scored else None
        self.merges = self._merges(file)

    def is_control(self, id: int) -> bool:
        return self.types[id] not in (NORMAL, USER_DEFINED, BYTE)

    def control_id(self, spelling: str) -> int | None:
        id = self.ids.get(spelling)
        return id if id is not None and self.is_control(id) else None

    def has_type(self, kind: int) -> NDArray[np.bool_]:
        return np.equal(np.frombuffer(self.types, np.uint8), kind)

    def of_type(self, kind: int) -> dict[str, int]:
        ids = np.flatnonzero(self.has_type(kind))[::-1].tolist()
        found = dict(zip(map(self.tokens.__getitem__, ids), ids, strict=True))
        found.pop("", None)
        return found

    def piece(self, id: int) -> bytes:
        token, kind = self.tokens[id], self.types[id]
        if self.is_control(id):
            return b""
        if kind == BYTE:
            return bytes.fromhex(token[3:5])
        if self.kind != BYTE_BPE:
            return token.replace(SPACE, " ").encode()
        if kind == USER_DEFINED:
            return token.encode()
        return b"".join([_BYTE_OF.get(char) or char.encode() for char in token])

    def listed(self, file: ModelFile, key: str) -> frozenset[int]:
        """The ids in one of the lists that conversion writes where GGUF has no key."""
        ids = file.get(f"tokenizer.ggml.{key}", np.ndarray, np.zeros(0, int))
        if ids.dtype.kind not in "iu" or not ((ids >= 0) & (ids < len(self.tokens))).all():
            raise self.error(key, f"must be ids below {len(self.tokens)}")
        return frozenset(np.flatnonzero(np.bincount(ids.astype(np.intp))).tolist())

    def check_merges(self, merges: Iterable[str]) -> None:
        ids = self.ids
        for merge in merges:
            left, _, right = merge.partition(" ")
            if not (left and right and left in ids and right in ids and left + right in ids):
                raise self.error("merges", f"has {merge[:80]!r}: not two tokens that make a third")

    def error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.path}: tokenizer.ggml.{key} {problem}")

    def _checked_longest(self) -> int:
        if not self.tokens:
            raise self.error("tokens", "is empty")
        lengths = list(map(len, self.tokens))
        if (longest := max(lengths)) > MAX_TOKEN_CHARS:
            problem = f"has a token of {longest} characters; the limit is {MAX_TOKEN_CHARS}"
            raise self.error("tokens", problem)
        if (total := sum(lengths)) > MAX_VOCABULARY_CHARS:
            problem = f"has {total} characters; the limit is {MAX_VOCABULARY_CHARS}"
            raise self.error("tokens", problem)
        return max(longest, 1)

    def _roles(self, file: ModelFile) -> list[int | None]:
        """The ids of BOS, EOS and the unknown token."""
        keys = [["bos"], ["eos"], ["unknown"]]
        if self.kind == WORDPIECE:
            keys = [["cls", "bos"], ["seperator", "eos"], ["unknown"]]  # GGUF spells it so
        roles = []
        for names, usual in zip(keys, _USUAL.get(self.kind, [None] * 3), strict=True):
            found = [*(self._id(file, name) for name in names), usual and self.ids.get(usual)]
            roles.append(next((id for id in found if isinstance(id, int)), None))
        if self.kind in (WORDPIECE, UNIGRAM) and roles[2] is None:
            raise self.error("unknown_token_id", f"is missing, and {self.kind!r} needs it")
        return roles

    def _named(self, file: ModelFile) -> dict[str, str]:
        """The special tokens, by the names that chat templates know them by."""
        keys = {"pad": "padding", "sep": "seperator", "cls": "cls", "mask": "mask"}
        # Only a template reads these, so one that is out of range does not spoil the file.
        ids = {name: file.metadata.get(f"tokenizer.ggml.{keys[name]}_token_id") for name in keys}
        ids |= {"bos": self.bos, "eos": self.eos, "unk": self.unknown}
        usual = {
            f"{name}_token": self.tokens[id]
            for name, id in ids.items()
            if type(id) is int and 0 <= id < len(self.tokens)
        }
        others = {
            key.removeprefix(NAMED_TOKENS): file.get(key, str)
            for key in file.metadata
            if key.startswith(NAMED_TOKENS) and key.endswith("_token")
        }
        return usual | others

    def _id(self, file: ModelFile, name: str) -> int | None:
        id = file.get(f"tokenizer.ggml.{name}_token_id", int, None)
        if id in (None, -1, 0xFFFFFFFF):  # the ways of writing "none"
            return None
        if id not in range(len(self.tokens)):
            problem = f"is {id}, but there are {len(self.tokens)} tokens"
            raise self.error(f"{name}_token_id", problem)
        return id

    def _numbers(self, file: ModelFile, key: str) -> NDArray[Any] | None:
        values = file.get(f"tokenizer.ggml.{key}", np.ndarray, None)
        if values is not None and values.shape != (len(self.tokens),):
            raise self.error(key, f"has {values.size} values for {len(self.tokens)} tokens")
        if values is not None and np.isnan(values).any():
            raise self.error(key, "has a value that is not a number")
        return values

    def _merges(self, file: ModelFile) -> tuple[str, ...] | None:
        """The merges, best first; None if scores rank them, or the vocabulary is not a BPE."""
        listed = self.kind in (BYTE_BPE, SPACED_BPE)
        if not listed and not file.get("tokenizer.ggml.use_merges", bool, False):
            return None
        key = "tokenizer.ggml.merges"  # GGUF has no empty arrays
        merges: tuple[str, ...] = file.get(key, tuple) if listed else file.get(key, tuple, ())
        self.check_merges(merges[:: len(merges) // _MERGES_CHECKED_AT_LOAD + 1])
        return merges

    def _types(self, file: ModelFile, declared: set[Any]) -> bytes:
        given = self._numbers(file, "token_type")
        if given is None:
            types = np.array([self._guess_type(id) for id in range(len(self.tokens))], np.uint8)
        elif given.dtype.kind in "iu" and given.min() >= 0 and given.max() <= BYTE:
            types = given.astype(np.uint8)
        else:
            raise self.error("token_type", "has a value that is not a token type")
        types[list(self._mistyped(types, declared) - self.listed(file, "text_token_ids"))] = CONTROL
        for id in np.flatnonzero(types == BYTE).tolist():
            if not _BYTE_TOKEN.fullmatch(self.tokens[id]):
                raise self.error("tokens", f"spells the byte token {id} {self.tokens[id]!r}")
        return types.tobytes()

    def _mistyped(self, types: NDArray[np.uint8], declared: set[int]) -> set[int]:
        """The markers that have the type of text, so that any text could spell them."""
        html = ("<s>", "</s>") if "<bos>" in self.ids else ()
        added = {
            id
            for id in np.flatnonzero(types == USER_DEFINED).tolist()
            if id in declared
            or (ADDED_MARKER.fullmatch(self.tokens[id]) and self.tokens[id] not in html)
        }
        shaped = map(self.ids.get, WORD_MARKER.findall("\n".join(self.tokens)))
        named = (id for id in declared if _ENCLOSED.fullmatch(self.tokens[id]))
        return added | {id for id in (*shaped, *named) if id is not None and types[id] == NORMAL}

    def _guess_type(self, id: int) -> int:
        is_marker = self.kind == SENTENCEPIECE and self.tokens[id] in ("<s>", "</s>")
        if is_marker or id in (self.bos, self.eos, self.unknown):
            return CONTROL
        return BYTE if self.kind != BYTE_BPE and _BYTE_TOKEN.fullmatch(self.tokens[id]) else NORMAL
