"""A converted folder gives the ids that transformers gives, whatever its tokenizer's settings."""

import functools
import io
import json
import random

import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import nopal
from hf_folders import CORPUS, byte_bpe_json, write_json
from vocabularies import convert_tokenizer

transformers = pytest.importorskip("transformers")

FRAGMENTS = [
    *(" ", " ", "  ", "\n", "\t", "the", " the", "The", "cactus", "rain", "años", "an\u0303os"),
    *("2024", "didn't", ".", ",", "кактус", "仙人掌", "🌵", "É", "\u00a0", "ﬁ", "_"),
]
PLAIN = ["<|refund|>", "<think>", "saguaro", "Opuntia ficus", "ñu", "[x]"]
SPECIAL = ["<|im_start|>", "<|im_end|>", "<extra>"]
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|\p{N}"
    r"| ?[^\s\p{L}MARK\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = [
    QWEN.replace("LETTER", r"\p{L}").replace("MARK", ""),
    QWEN.replace("LETTER", r"[\p{L}\p{M}]").replace("MARK", r"\p{M}"),
    QWEN.replace("LETTER", r"\p{L}").replace("MARK", "").replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
]


@functools.cache
def character_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([*CORPUS, "a  b  c    d"], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def spaced(rng):
    tokenizer = Tokenizer(
        models.BPE(*character_bpe(), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    style = rng.choice(["first", "always", "never", "prepend", "replace"])
    respell = normalizers.Replace(" ", "▁")
    if style == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), respell])
    elif style == "replace":
        tokenizer.normalizer = respell
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", style, split=rng.random() < 0.3)
    model_type, name = rng.choice(
        [("llama", "LlamaTokenizer"), ("llama", "PreTrainedTokenizerFast")] * 2
        + [("mistral", "LlamaTokenizer"), ("phi3", "LlamaTokenizerFast")]
        + [("gemma2", "GemmaTokenizer")] * 6 * (style == "replace")
    )
    settings = {"tokenizer_class": name, "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"unk_token": "<unk>", "pad_token": "<unk>", "mask_token": "<unk>"}
    settings |= rng.choice([{}, {"legacy": True}, {"legacy": False}])
    settings |= rng.choice([{}, {"add_prefix_space": True}, {"add_prefix_space": False}])
    return tokenizer, model_type, settings, ("<s>", "</s>")


def byte_level(rng):
    tokenizer = Tokenizer.from_str(byte_bpe_json())
    words = pre_tokenizers.Split(Regex(rng.choice(PATTERNS)), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.model.ignore_merges = rng.random() < 0.5
    if rng.random() < 0.5:
        tokenizer.normalizer = normalizers.NFC()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|turn|>"}
    return tokenizer, "llama", settings, ("<|begin|>", "<|stop|>")


@functools.cache
def word_pieces():
    words = [word for text in CORPUS for word in f"{text} {text.lower()} anos".split()]
    parts = [*words, *(w[:2] for w in words), *(f"##{w[2:]}" for w in words if w[2:]), *".,'仙人"]
    listed = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##the", "e", *parts])
    return {word: id for id, word in enumerate(listed)}


def bert(rng):
    lower, accents = rng.random() < 0.5, rng.choice([None, True, False])
    ideographs = rng.random() < 0.7
    tokenizer = Tokenizer(models.WordPiece(word_pieces(), unk_token="[UNK]"))
    tokenizer.add_special_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    tokenizer.normalizer = normalizers.BertNormalizer(True, ideographs, accents, lower)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": lower}
    settings |= {"strip_accents": accents, "tokenize_chinese_chars": ideographs}
    return tokenizer, "bert", settings, ("[CLS]", "[SEP]")


@functools.cache
def unigram_pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=120,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    return ModelProto.FromString(model.getvalue())


def unigram(rng):
    source = unigram_pieces()
    tokenizer = Tokenizer(models.Unigram([(p.piece, p.score) for p in source.pieces], 0, False))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Precompiled(source.normalizer_spec.precompiled_charsmap)
    squeeze = [pre_tokenizers.WhitespaceSplit()] * (rng.random() < 0.7)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*squeeze, pre_tokenizers.Metaspace()])
    return tokenizer, "bert", {"tokenizer_class": "PreTrainedTokenizerFast"}, ("<s>", "</s>")


def save(folder, family, rng):
    """Write a tokenizer with random settings, and return the spellings of its added tokens."""
    tokenizer, model_type, settings, (bos, eos) = family(rng)
    added = rng.sample(PLAIN, 3) + rng.sample(SPECIAL, 2)
    for text in added:
        flags = {flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "single_word")}
        special = text in SPECIAL
        normalized = not special and rng.random() < 0.5
        tokenizer.add_tokens([AddedToken(text, special=special, normalized=normalized, **flags)])
    before, after = (family is bert or rng.random() < 0.5 for _ in range(2))
    tokenizer.post_processor = processors.TemplateProcessing(
        [bos] * before + ["$A"] + [eos] * after,
        special_tokens=[(text, tokenizer.token_to_id(text)) for text in (bos, eos)],
    )
    if rng.random() < 0.5:  # as transformers 4 saves it
        listed = json.loads(tokenizer.to_str())["added_tokens"]
        settings["added_tokens_decoder"] = {token.pop("id"): token for token in listed}
        settings |= {"add_bos_token": before, "add_eos_token": after}
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "config.json", {"model_type": model_type})
    return added


@pytest.mark.parametrize(
    ("family", "seed"),
    [(spaced, seed) for seed in range(60)]
    + [(family, seed) for family in (byte_level, bert, unigram) for seed in range(12)]
    + [(byte_level, 100), (byte_level, 122)],  # a single_word token where merges are ignored
)
def test_ids_are_those_of_transformers(tmp_path, family, seed):
    rng = random.Random(seed)
    added = save(tmp_path, family, rng)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = nopal.load_tokenizer(convert_tokenizer(tmp_path, len(theirs) + 3))
    for _ in range(60):
        text = "".join(rng.choices(FRAGMENTS + added * 2, k=rng.randrange(9)))
        assert ours.encode(text, special=True) == theirs(text).input_ids, text
    long = "".join(rng.choices(FRAGMENTS, k=7000 * (seed < 6)))
    assert ours.encode(long) == theirs(long).input_ids


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "repo", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"], ids=["bert", "unigram"]
)
def test_real_embedders_get_the_ids_of_transformers(tmp_path, repo):
    names = ["config.json", "tokenizer*", "special_tokens_map.json"]
    folder = snapshot_download(f"sentence-transformers/{repo}", allow_patterns=names)
    theirs = Tokenizer.from_file(f"{folder}/tokenizer.json")
    theirs.no_padding()
    theirs.no_truncation()
    ours = nopal.load_tokenizer(convert_tokenizer(folder, theirs.get_vocab_size(), tmp_path))
    for text in [*CORPUS, "", "".join(FRAGMENTS), " ".join(CORPUS) * 60]:
        assert ours.encode(text) == theirs.encode(text).ids
