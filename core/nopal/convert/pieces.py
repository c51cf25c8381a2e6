"""Read a SentencePiece tokenizer.model."""

from dataclasses import dataclass
from pathlib import Path

from gguf import TokenType

from nopal.convert.folder import LFS_POINTER
from nopal.errors import ModelError


@dataclass(frozen=True)
class Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0


def read_pieces(path: Path) -> tuple[list[Token], bool]:
    """The tokens in the order of their ids, and whether a space is put before the text."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(LFS_POINTER.encode()):
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    damaged = ModelError(f"{path} is cut short or is not a SentencePiece model")
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        raise damaged from None
    tokens = [Token(piece.piece, TokenType(piece.type), piece.score) for piece in model.pieces]
    if not model.HasField("normalizer_spec") or any(type(t.text) is not str for t in tokens):
        raise damaged
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ModelError(f"{path} is not a BPE model; a Unigram needs its tokenizer.json")
    if model.normalizer_spec.precompiled_charsmap:
        raise ModelError(f"{path} normalizes its text (NFKC or the like), which is not supported")
    return tokens, model.normalizer_spec.add_dummy_prefix
