"""The GGUF keys of a vocabulary, from tokenizer.json, tokenizer.model or vocab.txt."""

from dataclasses import replace
from typing import Any

import numpy as np
from gguf import TokenType

from nopal.convert.added_tokens import added_keys, check_rows, read_added, with_added
from nopal.convert.base_vocabulary import read_base
from nopal.convert.folder import read_json
from nopal.convert.pieces import Token
from nopal.convert.special import chat_templates, named_tokens, special_ids
from nopal.errors import ModelError
from nopal.hooks.conversion import Checkpoint
from nopal.text.vocabulary import (
    BYTE_BPE,
    NAMED_TOKENS,
    SENTENCEPIECE,
    SPACE,
    SPACED_BPE,
    WORDPIECE,
)

_BERT_NAMES = {
    f"{name}_token": f"[{name.upper()}]" for name in ["unk", "sep", "pad", "cls", "mask"]
}


def tokenizer_metadata(checkpoint: Checkpoint, size: int, pre: str | None) -> dict[str, Any]:
    """The keys for an embedding of `size` rows. `pre` overrides the pre-tokenizer's name."""
    folder = checkpoint.folder
    spec = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    try:
        tokens, keys = read_base(checkpoint, spec, settings, pre)
        if tokens and max(tokens) >= size:
            raise ModelError(
                f"{folder}: the tokenizer has {max(tokens) + 1} tokens, but the embedding has "
                f"{size} rows"
            )
        kind = keys["model"]
        named = (_BERT_NAMES if kind == WORDPIECE else {}) | named_tokens(folder, settings)
        every = read_added(folder, spec, settings)
        added = {id_: token for id_, token in every.items() if id_ < size}
        tokens = with_added(tokens, added, named.values())
        listed = [tokens.get(id_) or Token(f"[PAD{id_}]", TokenType.UNUSED) for id_ in range(size)]
        keys |= special_ids(checkpoint, spec, settings, named, [t.text for t in listed], kind)
        templates = chat_templates(folder, settings)
        sources = [source for source in templates.values() if isinstance(source, str)]
        check_rows(folder, [t.text for id_, t in every.items() if id_ >= size], named, sources)
        ends = [keys.get(f"{role}_token_id") for role in ("bos", "eos", "eot", "eom")]
        keys |= added_keys(added, sources, ends)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ModelError(f"{folder} has a malformed tokenizer file: {error!r:.200}") from error
    if kind not in (BYTE_BPE, WORDPIECE):
        keys["scores"] = np.array([token.score for token in listed], np.float32)
    keys["tokens"] = [_respelt(token, kind).text for token in listed]
    keys["token_type"] = np.array([token.type for token in listed], np.int32)
    if kind in (SENTENCEPIECE, SPACED_BPE) and "merges" in keys:
        keys["merges"] = _among(keys["merges"], set(keys["tokens"]))
    names = {f"{NAMED_TOKENS}{name}": text for name, text in named.items()}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | names | templates


def _respelt(token: Token, kind: str) -> Token:
    if kind == WORDPIECE and token.type == TokenType.NORMAL:
        inside = token.text.startswith("##") and token.text != "##"
        return replace(token, text=token.text[2:] if inside else SPACE + token.text)
    if kind in (SENTENCEPIECE, SPACED_BPE) and token.type == TokenType.USER_DEFINED:
        # GGUF runtimes look for it in the raw text, before spaces become ▁.
        return replace(token, text=token.text.replace(SPACE, " "))
    return token


def _among(merges: list[str], words: set[str]) -> list[str]:
    """The merges whose tokens have kept their spellings."""
    return [
        merge for merge in merges if words.issuperset([*merge.split(" "), merge.replace(" ", "")])
    ]
