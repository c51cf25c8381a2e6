"""A converted vocabulary gives the ids of the tokenizer that it came from."""

import base64
import io
import json
from importlib import resources

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import nopal
from hf_folders import CORPUS, TEMPLATE, edit_json, gguf_contents, write_folder, write_json
from nopal.convert.pipeline import convert_folder
from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.text import ChatTemplate
from vocabularies import convert_tokenizer

TEXTS = [*CORPUS, " the  rain", "ДОЖДЬ 雨 ☔ 20245", "didn't DIDN'T tunasTunas\r\n\t/"]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SHORT"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SHORT"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = CASED.replace("SHORT", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}")


def tekken_pattern():
    data = resources.files(pytest.importorskip("mistral_common")) / "data" / "tekken_240718.json"
    with data.open(encoding="utf-8") as file:
        start = file.read(2000)
    return json.JSONDecoder().raw_decode(start[start.index("{", 1) :])[0]["pattern"]


def byte_level(regex):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=regex)


def split(pattern, behavior="isolated", invert=False):
    return [pre_tokenizers.Split(Regex(pattern), behavior, invert), byte_level(False)]


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model")


def converted(folder, **options):
    return convert_folder(folder, folder.parent / "out.gguf", force=True, **options).path


def keys(folder, **options):
    metadata, _ = gguf_contents(converted(folder, **options))
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): v for key, v in metadata.items()}


def change_tokenizer(folder, **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer.model if name == "ignore_merges" else tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def assert_ids(path, encode):
    ours = nopal.load_tokenizer(path)
    assert [ours.encode(text, bos=False) for text in TEXTS] == [encode(text) for text in TEXTS]
    llama_cpp = pytest.importorskip("llama_cpp")
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    assert [peer.tokenize(t.encode(), add_bos=False) for t in TEXTS] == [encode(t) for t in TEXTS]


@pytest.mark.parametrize(
    ("name", "stages", "ignore_merges"),
    [
        ("gpt-2", lambda: [byte_level(True)], False),
        ("smollm", lambda: [pre_tokenizers.Digits(True), byte_level(True)], False),
        ("llama-bpe", lambda: split(LLAMA3), True),
        ("dbrx", lambda: split(LLAMA3), False),
        ("stablelm2", lambda: split(LLAMA3.replace("{1,3}", "")), False),
        ("tekken", lambda: split(tekken_pattern()), True),
        ("gpt-4o", lambda: split(GPT4O, "removed", True), False),
    ],
)
def test_a_byte_bpe_is_named_by_its_structure(folder, name, stages, ignore_merges):
    splitter = pre_tokenizers.Sequence(stages())
    source = change_tokenizer(folder, pre_tokenizer=splitter, ignore_merges=ignore_merges)
    assert keys(folder)["pre"] == name
    assert_ids(converted(folder), lambda text: source.encode(text).ids)


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": pre_tokenizers.Sequence(split(r"\w+"))},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"normalizer": normalizers.NFKC()},
    ],
)
def test_an_unknown_way_to_split_must_be_named(folder, parts):
    change_tokenizer(folder, **parts)
    with pytest.raises(ModelError, match="--pre-tokenizer"):
        converted(folder)
    assert keys(folder, pre_tokenizer="qwen2")["pre"] == "qwen2"


def test_merges_may_be_pairs_or_strings(folder):
    expected = keys(folder)
    model = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    edit_json(folder / "tokenizer.json", model=model | {"merges": merges})
    assert keys(folder) == expected


def train_pieces(folder, **options):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    defaults = {"model_type": "bpe", "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=420,
        hard_vocab_limit=False,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **defaults | options,
    )
    write_folder(folder, vocab_size=448)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.json").unlink()
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("prefix", [True, False])
def test_tokenizer_model_gives_sentencepieces_ids(folder, prefix):
    source = train_pieces(folder, add_dummy_prefix=prefix)
    found, count = keys(folder), source.vocab_size()
    assert found["tokens"][:count] == tuple(map(source.id_to_piece, range(count)))
    assert found["scores"][:count] == list(map(source.get_score, range(count)))
    assert set(found["token_type"][count:]) == {TokenType.UNUSED}
    assert (found["bos_token_id"], found["eos_token_id"], found["add_bos_token"]) == (1, 2, True)
    assert_ids(converted(folder), source.encode)


def test_a_real_sentencepiece_vocabulary_survives_being_only_json(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    transformers = pytest.importorskip("transformers")
    data = resources.files(pytest.importorskip("mistral_common")) / "data" / "tokenizer.model.v1"
    source = sentencepiece.SentencePieceProcessor(model_proto=data.read_bytes())
    vocab = {source.id_to_piece(n): n for n in range(source.vocab_size())}
    scores = {piece: source.get_score(n) for piece, n in vocab.items()}
    merges = pytest.importorskip("transformers.convert_slow_tokenizer").generate_merges(
        vocab, scores
    )
    folder = write_folder(tmp_path / "model", vocab_size=len(vocab))
    transformers.LlamaTokenizer(vocab=vocab, merges=merges).save_pretrained(folder)
    assert not (folder / "tokenizer.model").exists()
    # SentencePiece's own rule for the first space, where that class has another.
    spacing = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    change_tokenizer(folder, normalizer=spacing, pre_tokenizer=None)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert_ids(converted(folder), source.encode)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model_type": "unigram"}, "Unigram"), ({"normalization_rule_name": "nfkc"}, "normalizes")],
)
def test_pieces_that_gguf_cannot_describe_are_refused(folder, options, message):
    train_pieces(folder, **options)
    with pytest.raises(ModelError, match=message):
        converted(folder)


def test_a_damaged_tokenizer_model_is_named(folder):
    train_pieces(folder)
    whole = (folder / "tokenizer.model").read_bytes()
    for data in (b"", whole[:999], whole[:-1], base64.b64encode(whole)):
        (folder / "tokenizer.model").write_bytes(data)
        with pytest.raises(ModelError, match=r"tokenizer\.model is cut short or is not"):
            converted(folder)


def test_added_tokens_get_their_ids_and_kinds(folder):
    train_pieces(folder)
    write_json(folder / "added_tokens.json", {"<|end|>": 440, "<beyond>": 448})
    decoder = {"441": {"content": "<|user|>", "special": True}, "442": {"content": "▁ñandú"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=decoder)
    with pytest.warns(nopal.NopalWarning, match="no row for '<beyond>'"):
        found = keys(folder)
    assert found["tokens"][440:443] == ("<|end|>", "<|user|>", " ñandú")
    assert found["token_type"][440:443] == [TokenType.CONTROL] * 2 + [TokenType.USER_DEFINED]
    assert len(found["tokens"]) == 448


@pytest.mark.parametrize("ends", [2, [2, 1], [300, 2]])
def test_every_end_token_of_the_generation_config_stops_a_reply(folder, ends):
    write_json(folder / "generation_config.json", {"eos_token_id": ends})
    assert keys(folder)["eos_token_id"] == 1
    with ModelFile(converted(folder)) as file:
        template = ChatTemplate.from_file(file, nopal.Tokenizer(file))
    assert template.end_tokens == {1, *np.atleast_1d(ends).tolist()}


def test_more_end_tokens_than_gguf_has_keys_for_are_listed(folder):
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 300, 301]})
    assert keys(folder)["eos_token_ids"] == [1, 2, 300, 301]


def test_bos_follows_the_setting_or_else_the_post_processor(folder):
    assert keys(folder)["add_bos_token"] is False
    template = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    change_tokenizer(folder, post_processor=processors.Sequence([processors.ByteLevel(), template]))
    assert keys(folder)["add_bos_token"] is True
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert keys(folder)["add_bos_token"] is False


def test_special_tokens_may_be_objects_in_the_older_map(folder):
    write_json(folder / "tokenizer_config.json", {})
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|turn|>"}})
    found = keys(folder)
    assert (found["eos_token_id"], found["eot_token_id"]) == (2, 1)


def test_the_chat_template_comes_from_wherever_it_is_kept(folder):
    assert keys(folder)["chat_template"] == TEMPLATE
    named = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    found = keys(folder)
    assert (found["chat_template"], found["chat_template.tool_use"]) == ("D", "T")
    (folder / "chat_template.jinja").write_bytes("你好\r\n{{ x }}".encode("utf-8-sig"))
    assert keys(folder)["chat_template"] == "你好\n{{ x }}"


def test_an_added_token_that_is_not_special_is_text_unless_it_marks_turns(folder):
    source = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = ["<|refund|>", "<｜User｜>", "<|im_end|>"]
    source.add_tokens([AddedToken(word, special=False) for word in words])
    source.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template="<｜User｜>" + TEMPLATE)
    ours = nopal.load_tokenizer(converted(folder))
    ids = [source.token_to_id(word) for word in words]
    assert ours.decode(ids) == "<|refund|>"
    assert set(ours.encode("".join(words))) & set(ids) == {ids[0]}


def test_every_named_token_is_kept_for_the_template(folder):
    named = {"pad_token": {"content": "<|stop|>"}, "extra_special_tokens": {"go_token": "<|turn|>"}}
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, **named)
    assert nopal.load_tokenizer(converted(folder))._named_tokens == {
        "bos_token": "<|begin|>",
        "eos_token": "<|stop|>",
        "pad_token": "<|stop|>",
        "go_token": "<|turn|>",
    }


def test_an_embedders_end_token_is_the_one_that_its_post_processor_adds(folder):
    template = processors.TemplateProcessing("$A <|turn|>", special_tokens=[("<|turn|>", 2)])
    source = change_tokenizer(folder, post_processor=template)
    with ModelFile(converted(folder)) as file:
        ours = nopal.Tokenizer(file)
        assert ChatTemplate.from_file(file, ours).end_tokens == {1, 2}
    assert ours.encode("the rain") == source.encode("the rain").ids


def test_legacy_false_beside_tokenizer_model_alone_puts_no_space_after_a_marker(folder):
    source = train_pieces(folder)
    edit_json(folder / "tokenizer_config.json", legacy=False)
    ids = nopal.load_tokenizer(converted(folder)).encode("rain</s>rain", special=True)
    assert "".join(map(source.id_to_piece, ids)) == "<s>▁rain</s>rain"


def test_gemma4s_bpe_keeps_its_merges(tmp_path):
    words = ["<bos>", "▁", "a", "b", "\n", "▁a", "ab", "\n\n", "▁ab"]
    words += [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("\n", "\n"), ("a", "b"), ("▁", "a"), ("▁a", "b")]
    source = Tokenizer(models.BPE({w: n for n, w in enumerate(words)}, merges, byte_fallback=True))
    source.normalizer = normalizers.Replace(" ", "▁")
    source.save(str(tmp_path / "tokenizer.json"))
    path = convert_tokenizer(tmp_path, len(words), pre="gemma4")
    assert gguf_contents(path)[0]["tokenizer.ggml.model"] == "gemma4"
    text = "ab ab a\n\n\né"
    assert nopal.load_tokenizer(path).encode(text) == source.encode(text).ids


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
@pytest.mark.parametrize(("lower", "ids"), [(True, [2, 4, 6, 1, 3]), (False, [2, 5, 6, 1, 3])])
def test_a_word_piece_vocabulary_may_be_only_vocab_txt(tmp_path, start, end, lower, ids):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cafe", "Café", "##s", ""]
    (tmp_path / "vocab.txt").write_bytes((start + end.join(words)).encode())
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": lower})
    assert nopal.load_tokenizer(convert_tokenizer(tmp_path, 7)).encode("Cafés open") == ids


@pytest.mark.parametrize("use", [{"eos_token": "<|new|>"}, {"chat_template": "<|new|>"}])
def test_a_marker_with_no_embedding_row_is_refused_by_name(folder, use):
    added = {"352": {"content": "<|new|>", "special": True}, "353": {"content": "<pad>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, **use)
    with pytest.raises(ModelError, match=r"no row for '<\|new\|>'\. .*resize_token_embeddings"):
        converted(folder)
