"""Each name in the table cuts text as llama.cpp does."""

import functools
import json
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import nopal
from nopal.text.pre_tokenizers import KNOWN

FRAGMENTS = [
    *(" ", " ", "  ", "\n", "\r\n", "\t", "the", "The", "TALL", "'s", "'LL", "1", "2024", "12345"),
    *(
        ".",
        ",",
        "/",
        "(",
        "+=",
        "`",
        "$",
        "_",
        "！",
        "。",
        "año",
        "кот",
        "仙人",
        "かな",
        "한",
        "🌵",
    ),
]
TEXTS = ["".join(random.Random(seed).choices(FRAGMENTS, k=12)) for seed in range(150)]
# Outside ASCII, llama.cpp takes each letter to be of both cases.
CASELESS = [text.replace("кот", "kot").replace("ñ", "n") for text in TEXTS]


@functools.cache
def keys():
    """A vocabulary that was trained without any cuts, so that each cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*TEXTS, *FRAGMENTS * 20], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    words = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "model": "gpt2",
        "tokens": [*words, "<|bos|>"],
        "token_type": [1] * len(words) + [3],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": len(words),
    }


def assert_same_ids(ours, path, texts=TEXTS):
    peer = pytest.importorskip("llama_cpp").Llama(str(path), vocab_only=True, verbose=False)
    for text in texts:
        assert ours.encode(text) == peer.tokenize(text.encode()), text


@pytest.mark.parametrize("name", sorted(KNOWN))
def test_a_name_cuts_as_in_llama_cpp(write, name):
    path = write(keys() | {"pre": name})
    by_case = r"\p{Lo}" in KNOWN[name].patterns[0]
    texts = CASELESS if by_case else TEXTS
    if name == "kimi-k2":  # its own pattern cuts before a capital, and llama.cpp does not
        texts = [text.lower() for text in texts]
    assert_same_ids(nopal.load_tokenizer(path), path, texts)


def test_a_file_without_a_name_loads_as_in_llama_cpp_with_a_warning(write):
    path = write(keys())
    with pytest.warns(nopal.NopalWarning, match=r"no tokenizer\.ggml\.pre.*--override-kv"):
        ours = nopal.load_tokenizer(path)
    assert_same_ids(ours, path)
