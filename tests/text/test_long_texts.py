"""Windows, limits and the tables of short texts change no id."""

import random
import sys

import pytest
from sentencepiece import SentencePieceProcessor

import vocabularies
from hf_folders import CORPUS
from nopal.errors import ContextError, ModelError
from nopal.text import encoder
from nopal.text.tokenizer import COUNTED_EXCESS
from vocabularies import tiny_bpe, tiny_spm, tiny_word_pieces

UNITS = [
    "我们今天去学校。",
    "学校",
    "привет",
    "1234567",
    "a",
    " ",
    "\n",
    "aB ",
    "é",
    "Hi",
    "play, ",
]
KEYS = {
    "spm": tiny_spm(),
    "word pieces": tiny_word_pieces(),
    **{pre: tiny_bpe(pre=pre) for pre in ("llama-bpe", "smollm", "tekken", "qwen2", "default")},
}


@pytest.fixture(params=KEYS)
def tokenizer(request, build):
    return build(KEYS[request.param])[0]


@pytest.fixture
def seen(tokenizer, monkeypatch):
    """The length of each text that the library is given."""
    lengths, own = [], tokenizer._segmenter.encoder()
    library = own.whole()

    class Watched:
        def encode(self, text):
            lengths.append(len(text))
            return library.encode(text)

    monkeypatch.setattr(own, "_library_for", lambda text: Watched())
    return lengths


def test_windows_give_the_ids_of_the_whole_text(tokenizer, monkeypatch):
    rng = random.Random(0)
    runs = [rng.choice(UNITS) * rng.choice([1, 1, 2, 9, 150, 1100]) for _ in range(80)]
    text = "".join(runs) + "\n" + " " * 2000 + "\na"
    monkeypatch.setattr(encoder, "WINDOW", sys.maxsize)
    whole = tokenizer.encode(text)
    monkeypatch.setattr(encoder, "WINDOW", 1000)
    assert tokenizer.encode(text) == whole


@pytest.mark.parametrize("unit", ["学校", "привет", "1", "a", "🌵", "\0"])
def test_one_long_word_is_read_in_windows_and_in_linear_time(tokenizer, seen, unit):
    text = unit * (8 * encoder.WINDOW // len(unit))
    tokenizer.encode(text)
    assert max(seen) <= encoder.WINDOW
    assert sum(seen) < 3 * len(text)


@pytest.mark.parametrize("unit", ["我们今天去学校。", "привет, ", "1234,"])
def test_text_far_past_the_limit_is_refused_from_its_start(tokenizer, seen, unit):
    with pytest.raises(ContextError, match=r"needs at least \d+ tokens.*holds 30000"):
        tokenizer._encode(unit * (400_000 // len(unit)), limit=30_000)
    assert sum(seen) < 250_000


def test_text_a_little_past_the_limit_is_counted_in_full(tokenizer):
    text = "a," * (COUNTED_EXCESS // 3)
    assert tokenizer._encode(text, limit=10) == tokenizer.encode(text)


@pytest.mark.parametrize("keys", [tiny_spm(add_eos_token=True), tiny_word_pieces()])
@pytest.mark.parametrize("count", [3, 9, 20_000])
def test_truncating_keeps_the_end_token(build, keys, count):
    tokenizer, text = build(keys)[0], "a, " * count
    whole = tokenizer.encode(text)
    assert whole[-1] == tokenizer.eos_id
    assert tokenizer._encode(text, limit=16, truncate=True) == [*whole[:-1][:15], whole[-1]]


def test_short_texts_get_sentencepieces_ids_without_the_whole_table(build):
    pytest.importorskip("mistral_common")
    tokenizer = build(vocabularies.mistral_keys("v1"))[0]
    reference = SentencePieceProcessor(vocabularies.mistral_path("v1"))
    texts = [*CORPUS, " " * 40 + "x"]
    assert [tokenizer.encode(text, bos=False) for text in texts] == reference.encode(texts)
    assert tokenizer._segmenter.encoder()._whole is None


def padded(keys, count=8000):
    keys["tokens"] += [f"word{n}" for n in range(count)]
    keys["token_type"] += [1] * count
    return keys


@pytest.mark.parametrize("pre", ["llama-bpe", "qwen2"])
def test_short_texts_get_the_ids_of_the_whole_table_of_merges(build, pre):
    tokenizer = build(padded(tiny_bpe(pre=pre)))[0]
    texts = ["Hi aB a's 1234\n\nwhole   e\u0301", *CORPUS]
    first = [tokenizer.encode(text) for text in texts]
    assert tokenizer._segmenter.encoder()._whole is None
    tokenizer._prepare()
    assert first == [tokenizer.encode(text) for text in texts]


def test_a_bad_merge_among_many_is_named_when_the_whole_table_is_built(build):
    tokenizer = build(tiny_bpe(merges=["H i", "x y", *["H i"] * 3000]))[0]
    with pytest.raises(ModelError, match="'x y'"):
        tokenizer._prepare()
