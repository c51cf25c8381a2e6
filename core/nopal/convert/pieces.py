"""Read a SentencePiece tokenizer.model: six fields of a protocol buffer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from nopal.convert.folder import LFS_POINTER
from nopal.errors import ModelError

# Field numbers, as in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BPE = 3, 2
_CHARACTER_MAP, _DUMMY_PREFIX = 2, 3
_FIXED_SIZES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0


def read_pieces(path: Path) -> tuple[list[Token], bool]:
    """The tokens in the order of their ids, and whether a space is put before the text."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(LFS_POINTER.encode()):
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    try:
        fields = list(_fields(data))
        tokens = [_token(dict(_fields(value))) for number, value in fields if number == _PIECES]
        trainer, normalizer = (dict(_fields(dict(fields)[n])) for n in (_TRAINER, _NORMALIZER))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is cut short or is not a SentencePiece model") from None
    if trainer.get(_MODEL_TYPE) != _BPE:
        raise ModelError(f"{path} is not a BPE model; Unigram and others are not supported")
    if normalizer.get(_CHARACTER_MAP):
        raise ModelError(f"{path} normalizes its text (NFKC or the like), which is not supported")
    return tokens, bool(normalizer.get(_DUMMY_PREFIX, True))


def _token(piece: dict[int, Any]) -> Token:
    (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
    return Token(piece[_TEXT].decode(), TokenType(piece.get(_TYPE, 1)), score)  # GGUF's numbering


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire = divmod(tag, 8)
        if wire == 0:
            value, at = _varint(data, at)
            yield number, value
        else:
            size, start = _varint(data, at) if wire == 2 else (_FIXED_SIZES[wire], at)
            at = start + size
            if at > len(data):
                raise ValueError("a field runs past the end")
            yield number, data[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("a varint is too long")
