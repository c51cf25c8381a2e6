"""A checkpoint's tokens before any were added, and the keys that say how text becomes them."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from nopal.convert.folder import read_model_text
from nopal.convert.pieces import Token, read_pieces
from nopal.convert.splitting import pre_tokenizer_keys, stages
from nopal.errors import ModelError
from nopal.hooks.conversion import Checkpoint
from nopal.text.vocabulary import BYTE_BPE, SENTENCEPIECE, SPACE, SPACED_BPE, UNIGRAM, WORDPIECE

Json = Mapping[str, Any]
Base = tuple[dict[int, Token], dict[str, Any]]


def read_base(checkpoint: Checkpoint, spec: Json, settings: Json, pre: str | None) -> Base:
    folder = checkpoint.folder
    model = spec.get("model", {})
    parts = [*stages(spec.get("pre_tokenizer")), *stages(spec.get("decoder"))]
    has_pieces = (folder / "tokenizer.model").exists()
    if any(part["type"] == "ByteLevel" for part in parts):
        return _byte_bpe(folder, spec, pre)
    if isinstance(model.get("vocab"), list):  # older files do not give the model's type
        return _unigram(folder, spec)
    if "max_input_chars_per_word" in model:
        return _word_pieces(folder, spec, settings)
    if spec or has_pieces:
        return _spaced_bpe(checkpoint, spec, settings, pre)
    if (folder / "vocab.txt").exists():
        return _word_pieces(folder, spec, settings)
    raise ModelError(f"{folder} has no tokenizer.json or tokenizer.model; copy the model's in")


def _byte_bpe(folder: Path, spec: Json, pre: str | None) -> Base:
    vocab, merges = _bpe(folder, spec)
    keys = pre_tokenizer_keys(spec, pre)
    if keys is None:
        raise ModelError(
            f"{folder / 'tokenizer.json'} splits text in a way that has no known name. Give its "
            "tokenizer.ggml.pre with `nopal convert --pre-tokenizer`, or in a plugin's Conversion"
        )
    keys |= {"model": BYTE_BPE, "merges": [" ".join(pair) for pair in merges]}
    return {id_: Token(text) for text, id_ in vocab.items()}, keys


def _spaced_bpe(checkpoint: Checkpoint, spec: Json, settings: Json, pre: str | None) -> Base:
    """SentencePiece's BPE. Its own file is the source, unless tokenizer.json has outgrown it."""
    folder, path = checkpoint.folder, checkpoint.folder / "tokenizer.model"
    pieces, prefix = read_pieces(path) if path.exists() else ([], False)
    keys: dict[str, Any] = {"model": SENTENCEPIECE, "pre": "default"}
    keys |= _spacing(checkpoint, spec, settings, prefix)
    if not spec or (pieces and pre != SPACED_BPE and len(pieces) >= len(spec["model"]["vocab"])):
        return dict(enumerate(pieces)), keys
    vocab, merges = _bpe(folder, spec)
    spacing = ("Prepend", "Replace", "Metaspace", "Split")
    if not spec["model"].get("byte_fallback") or any(
        s["type"] not in spacing for s in _steps(spec)
    ):
        raise ModelError(
            f"{folder / 'tokenizer.json'} is neither a byte-level BPE nor a SentencePiece BPE with "
            "byte fallback and no normalization"
        )
    splits = any(s["type"] == "Metaspace" and s.get("split", True) for s in _steps(spec))
    if splits and not _is_rebuilt(checkpoint, settings):  # no merge crosses the start of a word
        merges = [pair for pair in merges if SPACE not in "".join(pair)[1:]]
    # For runtimes that go by scores: the earlier a token's first merge, the higher.
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    tokens = {}
    for text, id_ in vocab.items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        kind = TokenType.UNKNOWN if text == spec["model"].get("unk_token") else kind
        tokens[id_] = Token(text, kind, -float(ranks.get(text, len(ranks))))
    keys["merges"] = [" ".join(pair) for pair in merges]
    return tokens, keys | (
        {"model": pre, "pre": pre} if pre == SPACED_BPE else {"use_merges": True}
    )


def _spacing(checkpoint: Checkpoint, spec: Json, settings: Json, prefix: bool) -> dict[str, Any]:
    """Where a space is put before text. `prefix` is what tokenizer.model says."""
    scheme, asked = None, settings.get("add_prefix_space")
    if _is_rebuilt(checkpoint, settings):
        scheme = "never" if asked is False else "always" if settings.get("legacy") else "first"
    elif spec:
        prefix = any(step["type"] == "Prepend" for step in _steps(spec))
        scheme = None if prefix else _metaspace_scheme(spec)
    else:
        prefix = asked if isinstance(asked, bool) else prefix
        scheme = "first" if prefix and settings.get("legacy") is False else None
    return {"add_space_prefix": scheme != "never" if scheme else prefix, "prepend_scheme": scheme}


def _is_rebuilt(checkpoint: Checkpoint, settings: Json) -> bool:
    """Whether transformers takes the spacing from the settings, whatever tokenizer.json says.

    This one class does so, and only beside the type of model that it is named for.
    """
    name = str(settings.get("tokenizer_class")).removesuffix("Fast").lower()
    return name == f"{SENTENCEPIECE}tokenizer" == f"{checkpoint.config.get('model_type')}tokenizer"


def _metaspace_scheme(spec: Json) -> str | None:
    for step in _steps(spec):
        if step["type"] == "Metaspace":
            never = step.get("add_prefix_space") is False
            return "never" if never else str(step.get("prepend_scheme", "always"))
    return None


def _word_pieces(folder: Path, spec: Json, settings: Json) -> Base:
    if spec:
        vocab = _checked_ids(folder, spec["model"]["vocab"])
        kinds = [step["type"] for step in _steps(spec)]
        prefix = spec["model"].get("continuing_subword_prefix", "##")
        if kinds != ["BertNormalizer", "BertPreTokenizer"] or prefix != "##":
            raise ModelError(f"{folder / 'tokenizer.json'} is a WordPiece unlike BERT's: {kinds}")
        tokens = {id_: Token(text) for text, id_ in vocab.items()}
    else:
        lines = read_model_text(folder / "vocab.txt").rstrip("\n").split("\n")
        tokens = dict(enumerate(map(Token, lines)))
    rules = _steps(spec)[0] if spec else {}

    def setting(name: str, rule: str, default: bool) -> bool:
        found = settings.get(name, rules.get(rule))
        return default if found is None else bool(found)

    lowercase = setting("do_lower_case", "lowercase", True)
    return tokens, {
        "model": WORDPIECE,
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": setting("strip_accents", "strip_accents", lowercase),
        "normalizer.split_ideographs": setting(
            "tokenize_chinese_chars", "handle_chinese_chars", True
        ),
    }


def _unigram(folder: Path, spec: Json) -> Base:
    model, steps = spec["model"], {step["type"]: step for step in _steps(spec)}
    squeezing = {"Replace", "Strip", "WhitespaceSplit"}
    scheme = _metaspace_scheme(spec)
    others = steps.keys() - {"Precompiled", "Metaspace", *squeezing}
    if "Replace" in steps and steps["Replace"]["pattern"] != {"Regex": " {2,}"}:
        others.add("Replace")
    if others or scheme is None or model.get("byte_fallback"):
        raise ModelError(
            f"{folder / 'tokenizer.json'} is a Unigram with steps that are not supported: "
            f"{', '.join(sorted(others)) or 'byte fallback, or no Metaspace'}"
        )
    tokens = {n: Token(text, score=float(score)) for n, (text, score) in enumerate(model["vocab"])}
    unknown = model["unk_id"]
    tokens[unknown] = Token(tokens[unknown].text, TokenType.UNKNOWN)
    table = base64.b64decode(steps.get("Precompiled", {}).get("precompiled_charsmap") or "")
    return tokens, {
        "model": UNIGRAM,
        "pre": "default",
        "unknown_token_id": unknown,
        "add_space_prefix": scheme != "never",
        "remove_extra_whitespaces": bool(squeezing & steps.keys()),
        "precompiled_charsmap": np.frombuffer(table, np.uint8) if table else None,
    }


def _steps(spec: Json) -> list[Json]:
    return [*stages(spec.get("normalizer")), *stages(spec.get("pre_tokenizer"))]


def _bpe(folder: Path, spec: Json) -> tuple[dict[str, int], list[list[str]]]:
    model = spec["model"]
    if model.get("type", "BPE") != "BPE":
        raise ModelError(
            f"{folder / 'tokenizer.json'} is a {model['type']}; only BPE is supported, and a "
            "WordPiece or a Unigram that has its vocabulary and no byte-level step"
        )
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    return _checked_ids(folder, model["vocab"]), merges


def _checked_ids(folder: Path, vocab: dict[str, int]) -> dict[str, int]:
    if len({id_ for id_ in vocab.values() if type(id_) is int and id_ >= 0}) != len(vocab):
        raise ModelError(f"{folder / 'tokenizer.json'}: each token needs an integer id of its own")
    return vocab
