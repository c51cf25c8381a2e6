"""The GGUF keys of a vocabulary, from tokenizer.model or tokenizer.json."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from nopal.convert.folder import read_json
from nopal.convert.pieces import Token, read_pieces
from nopal.convert.special import chat_templates, special_ids, token_id
from nopal.convert.splitting import pre_tokenizer_name, stages
from nopal.errors import ModelError
from nopal.hooks.conversion import Checkpoint

Json = Mapping[str, Any]


def tokenizer_metadata(checkpoint: Checkpoint, size: int, pre: str | None) -> dict[str, Any]:
    """The keys for an embedding of `size` rows. `pre` overrides the pre-tokenizer's name."""
    folder = checkpoint.folder
    spec = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    try:
        tokens, keys = _base(folder, spec, settings, pre)
        if tokens and max(tokens) >= size:
            raise ModelError(
                f"{folder}: the tokenizer has {max(tokens) + 1} tokens, but the embedding has "
                f"{size} rows"
            )
        for id_, text, special in _added(folder, spec, settings):
            tokens[id_] = _merged(tokens.get(id_), text, special)
        # An added token past the embedding is dropped: the model could never read or write it.
        listed = [tokens.get(id_) or Token(f"[PAD{id_}]", TokenType.UNUSED) for id_ in range(size)]
        keys |= special_ids(checkpoint, spec, settings, [token.text for token in listed])
        templates = chat_templates(folder, settings)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ModelError(f"{folder} has a malformed tokenizer file: {error!r:.200}") from error
    if keys["model"] == "llama":
        keys["scores"] = np.array([token.score for token in listed], np.float32)
        listed = [_spaced(token) for token in listed]
    keys["tokens"] = [token.text for token in listed]
    keys["token_type"] = np.array([token.type for token in listed], np.int32)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _base(
    folder: Path, spec: Json, settings: Json, pre: str | None
) -> tuple[dict[int, Token], dict[str, Any]]:
    parts = [*stages(spec.get("pre_tokenizer")), *stages(spec.get("decoder"))]
    if any(part["type"] == "ByteLevel" for part in parts):
        return _byte_bpe(folder, spec, pre)
    if (folder / "tokenizer.model").exists():
        pieces, prefix = read_pieces(folder / "tokenizer.model")
        tokens = dict(enumerate(pieces))
    elif spec:
        tokens, prefix = _pieces_from_json(folder, spec)
    else:
        raise ModelError(f"{folder} has no tokenizer.json or tokenizer.model; copy the model's in")
    if isinstance(settings.get("add_prefix_space"), bool):
        prefix = settings["add_prefix_space"]
    return tokens, {"model": "llama", "pre": "default", "add_space_prefix": prefix}


def _byte_bpe(folder: Path, spec: Json, pre: str | None) -> tuple[dict[int, Token], dict[str, Any]]:
    vocab, merges = _bpe(folder, spec)
    pre = pre or pre_tokenizer_name(spec)
    if pre is None:
        raise ModelError(
            f"{folder / 'tokenizer.json'} splits text in a way that has no known name. Give its "
            "tokenizer.ggml.pre with `nopal convert --pre-tokenizer`, or in a plugin's Conversion"
        )
    keys = {"model": "gpt2", "pre": pre, "merges": [f"{left} {right}" for left, right in merges]}
    return {id_: Token(text) for text, id_ in vocab.items()}, keys


def _pieces_from_json(folder: Path, spec: Json) -> tuple[dict[int, Token], bool]:
    """Recover SentencePiece's scores: the earlier a token's first merge, the higher."""
    vocab, merges = _bpe(folder, spec)
    steps = [*stages(spec.get("normalizer")), *stages(spec.get("pre_tokenizer"))]
    spacing = ("Prepend", "Replace", "Metaspace", "Split")
    if not spec["model"].get("byte_fallback") or any(s["type"] not in spacing for s in steps):
        raise ModelError(
            f"{folder / 'tokenizer.json'} is neither a byte-level BPE nor a SentencePiece BPE with "
            "byte fallback and no normalization"
        )
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    tokens = {}
    for text, id_ in vocab.items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        kind = TokenType.UNKNOWN if text == spec["model"].get("unk_token") else kind
        tokens[id_] = Token(text, kind, -float(ranks.get(text, len(ranks))))
    return tokens, any(map(_prepends, steps))


def _prepends(step: Json) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Prepend")


def _bpe(folder: Path, spec: Json) -> tuple[dict[str, int], list[list[str]]]:
    model = spec["model"]
    if model.get("type", "BPE") != "BPE":
        raise ModelError(f"{folder / 'tokenizer.json'} is a {model['type']}; only BPE is supported")
    vocab = model["vocab"]
    if len({id_ for id_ in vocab.values() if type(id_) is int and id_ >= 0}) != len(vocab):
        raise ModelError(f"{folder / 'tokenizer.json'}: each token needs an integer id of its own")
    return vocab, [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]


def _added(folder: Path, spec: Json, settings: Json) -> Iterator[tuple[int, str, bool]]:
    """Each added token's id, text and whether it is special. The later files know better."""
    for text, id_ in read_json(folder / "added_tokens.json").items():
        yield (
            token_id(id_, folder / "added_tokens.json"),
            text,
            bool(re.fullmatch(r"<\S+>|\[\S+\]", text)),
        )
    for token in spec.get("added_tokens") or ():
        id_ = token_id(token["id"], folder / "tokenizer.json")
        yield id_, str(token["content"]), bool(token.get("special"))
    for id_, token in (settings.get("added_tokens_decoder") or {}).items():
        yield int(id_), str(token["content"]), bool(token.get("special"))


def _merged(known: Token | None, text: str, special: bool) -> Token:
    if known and known.text == text and known.type in (TokenType.UNKNOWN, TokenType.BYTE):
        return known
    kind = TokenType.CONTROL if special else TokenType.USER_DEFINED
    return Token(text, kind, known.score if known else 0.0)


def _spaced(token: Token) -> Token:
    """GGUF runtimes look for a user-defined token in the raw text, before spaces become ▁."""
    if token.type == TokenType.USER_DEFINED:
        return replace(token, text=token.text.replace("▁", " "))
    return token
