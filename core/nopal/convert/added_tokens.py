"""A checkpoint's added tokens: their types, and how each is found in text."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from nopal.convert.folder import read_json
from nopal.convert.pieces import Token
from nopal.convert.special import token_id
from nopal.errors import ModelError, NopalWarning
from nopal.text.control_tokens import ADDED_MARKER, marks_turns

Json = Mapping[str, Any]
_ENCLOSED = re.compile(r"<\S+>|\[\S+\]")


@dataclass(frozen=True)
class Added:
    text: str
    special: bool
    normalized: bool | None = None  # None if the files do not say
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


def read_added(folder: Path, spec: Json, settings: Json) -> dict[int, Added]:
    """The added tokens by id. The later files know better."""
    added = {
        token_id(id_, folder / "added_tokens.json"): Added(text, bool(_ENCLOSED.fullmatch(text)))
        for text, id_ in read_json(folder / "added_tokens.json").items()
    }
    for entry in spec.get("added_tokens") or ():
        added[token_id(entry["id"], folder / "tokenizer.json")] = _added(entry)
    for id_, entry in (settings.get("added_tokens_decoder") or {}).items():
        added[int(id_)] = _added(entry)
    return {id_: token for id_, token in added.items() if id_ >= 0}


def _added(entry: Json) -> Added:
    flags = (bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "single_word"))
    return Added(str(entry["content"]), bool(entry.get("special")), entry.get("normalized"), *flags)


def with_added(
    base: Mapping[int, Token], added: Mapping[int, Added], named: Iterable[str]
) -> dict[int, Token]:
    """A `named` token, such as the pad token, is special even if it is not listed as added."""
    special = set(filter(_ENCLOSED.fullmatch, named))
    tokens = {
        id_: replace(token, type=TokenType.CONTROL)
        if token.text in special and token.type == TokenType.NORMAL
        else token
        for id_, token in base.items()
    }
    for id_, token in added.items():
        known = tokens.get(id_, Token(""))
        if known.text != token.text or known.type not in (TokenType.UNKNOWN, TokenType.BYTE):
            kind = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
            tokens[id_] = Token(token.text, kind, known.score)
    return tokens


def check_rows(
    folder: Path, lost: Collection[str], named: Mapping[str, str], templates: Collection[str]
) -> None:
    """Name the added tokens past the embedding's rows, which the model cannot read or write."""

    def problem(texts: list[str]) -> str:
        shown = ", ".join(repr(text[:40]) for text in texts[:5]) + ", ..." * (len(texts) > 5)
        return (
            f"{folder}: the embedding has no row for {shown}. After adding tokens, call "
            "resize_token_embeddings, and train and save the embedding too"
        )

    ends = (named.get("bos_token"), named.get("eos_token"))
    if needed := [t for t in lost if t in ends or any(t in source for source in templates)]:
        raise ModelError(problem(needed))
    # Makers list a pad token or an image's placeholder there on purpose.
    if unexpected := [text for text in lost if text not in named.values()]:
        message = f"{problem(unexpected)}. Until then, such a token is read as plain text"
        warnings.warn(message, NopalWarning, stacklevel=2)


def added_keys(
    added: Mapping[int, Added], templates: Collection[str], ends: Collection[int | None]
) -> dict[str, Any]:
    """Lists of ids under `tokenizer.ggml`, for what GGUF's token types cannot say."""

    def only_looks_like_a_marker(id_: int, text: str) -> bool:
        is_used = id_ in ends or marks_turns(text) or any(text in source for source in templates)
        return bool(ADDED_MARKER.fullmatch(text)) and not is_used

    plain = {id_: token for id_, token in added.items() if not token.special}
    lists = {
        "text": [id_ for id_, token in plain.items() if only_looks_like_a_marker(id_, token.text)],
        "raw": [id_ for id_, token in plain.items() if token.normalized is False],
        "normalized": [id_ for id_, token in plain.items() if token.normalized],
        "lstrip": [id_ for id_, token in added.items() if token.lstrip],
        "rstrip": [id_ for id_, token in added.items() if token.rstrip],
        "single_word": [id_ for id_, token in added.items() if token.single_word],
    }
    return {
        f"{name}_token_ids": np.array(sorted(ids), np.int32) for name, ids in lists.items() if ids
    }
