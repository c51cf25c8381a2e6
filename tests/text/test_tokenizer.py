import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import vocabularies
from nopal.cli.tokenize import tokenize
from nopal.errors import InputError, ModelError, PluginError
from nopal.files import ModelFile
from nopal.plugin.text import PreTokenizer, Tokenizer
from nopal.text.pre_tokenizers import KNOWN
from vocabularies import PHI_MARKERS, shown, tiny_bpe, tiny_spm, tiny_word_pieces

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
fragments = st.sampled_from(
    [" ", "  ", "\n", "Hi", " the", "<s>", "<|eos|>", "<0x0A>", "🦙", "1234"]
)
# SentencePiece itself reads ▁ as a space.
texts = st.lists(fragments | st.text(st.characters(codec="utf-8", exclude_characters="▁"))).map(
    "".join
)


@pytest.fixture(scope="module", params=["spm", "llama-bpe", "smollm", "tekken", "gpt-4o", "gpt-2"])
def tokenizer(request, tmp_path_factory):
    keys = tiny_spm() if request.param == "spm" else tiny_bpe(pre=request.param)
    return vocabularies.load(vocabularies.write(tmp_path_factory.mktemp("v") / "v.gguf", keys))[0]


def spellings(tokenizer, text, **options):
    return [tokenizer.token(id) for id in tokenizer.encode(text, bos=False, **options)]


def streamed(tokenizer, ids, strip_prefix=True):
    decoder = tokenizer.decoder(strip_prefix=strip_prefix)
    return [*map(decoder.push, ids), decoder.flush()]


@seeded
@given(texts)
def test_text_round_trips_and_makes_no_control_token(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert not any(map(tokenizer.is_control, tokenizer.encode(text, bos=False)))


@seeded
@given(st.lists(st.integers(0, 268)))
def test_streamed_pieces_join_to_the_whole_text(tokenizer, ids):
    assert "".join(streamed(tokenizer, ids)).encode() == tokenizer.decode(ids).encode()


@pytest.mark.parametrize(
    ("data", "pieces"),
    [
        (b"\xf0\x9f\xa6\x99\n", ["", "", "", "🦙", "\n", ""]),
        (b"\xf0\x9f\xa6", ["", "", "", "\ufffd"]),
        (b"\n\xf0\x9fa\xffb", ["\n", "", "", "\ufffda", "\ufffd", "b", ""]),
    ],
)
def test_byte_tokens_stream_as_whole_characters(build, data, pieces):
    spm, bpe = build(tiny_spm())[0], build(tiny_bpe())[0]
    assert streamed(spm, [spm.token_id(f"<0x{byte:02X}>") for byte in data]) == pieces
    assert streamed(bpe, list(data)) == pieces


def test_only_sentencepieces_own_leading_space_is_stripped(build):
    spm, bpe = build(tiny_spm())[0], build(tiny_bpe())[0]
    ids = spm.encode("Hi Hi")
    assert streamed(spm, ids) == ["", "Hi", " Hi", ""]
    assert streamed(spm, ids, strip_prefix=False) == ["", " Hi", " Hi", ""]
    assert streamed(bpe, [32]) == [" ", ""]


def test_raw_text_can_opt_in_to_control_tokens(build):
    tokenizer, _ = build(tiny_spm("<|end|>"))
    assert shown(tokenizer, tokenizer.encode("Hi<|end|>")) == "⟦<s>⟧ Hi<|end|>"
    assert shown(tokenizer, tokenizer.encode("<s>Hi<|end|>", special=True)) == "⟦<s>⟧ Hi⟦<|end|>⟧"


def test_a_marker_stored_as_user_defined_is_still_a_control_token(build):
    keys = tiny_spm("<|im_end|>")
    keys["token_type"][2:4] = [4, 4]
    tokenizer, template = build(keys)
    assert template.end_tokens == {2, 3}
    assert not {2, 3} & set(tokenizer.encode("</s><|im_end|>"))


@pytest.mark.parametrize("kind", [1, 4], ids=["normal", "added"])
@pytest.mark.parametrize(
    "marker", ["<|im_start|>", "<｜User｜>", "<|turn>", "<channel|>", "[ARGS]"]
)
def test_text_cannot_spell_a_marker_that_has_the_type_of_text(build, marker, kind):
    keys = tiny_spm(marker)
    keys["token_type"][3] = kind
    tokenizer = build(keys)[0]
    assert tokenizer.decode(tokenizer.encode(marker)) == marker
    assert 3 not in tokenizer.encode(marker)
    assert tokenizer.encode(marker, special=True) == [1, 3]


def test_words_that_resemble_markers_stay_words(build):
    keys = tiny_bpe("<|bos|>", "<|eos|>", "<s>", "</s>", "<|>")
    keys["token_type"][-3:] = [1] * 3
    gemma = tiny_spm("<bos>", "<eos>", bos_token_id=3, eos_token_id=4)
    gemma["token_type"][1:3] = [4, 4]
    for tokenizer, template in (build(keys), build(gemma)):
        assert tokenizer.decode(map(tokenizer.token_id, ["<s>", "</s>"])) == "<s></s>"
        assert template.end_tokens == {tokenizer.eos_id}
    assert build(keys)[0].piece(len(keys["tokens"]) - 1) == b"<|>"


def test_word_pieces_are_enclosed_as_the_file_says(build):
    tokenizer = build(tiny_word_pieces())[0]
    assert tokenizer.encode("Playing,CAFÉ [SEP]") == [2, 4, 5, 8, 6, 1, 1, 1, 3]
    assert tokenizer.encode("[CLS] play [SEP]", special=True) == [2, 4, 3]
    assert tokenizer.encode("play", bos=False) == [4]
    assert tokenizer.encode("play", eos=False) == [2, 4]
    assert tokenizer.encode("play", bos=False, eos=True) == [4, 3]
    assert tokenizer.decode([2, 4, 5, 6, 3]) == "playing cafe"
    cased = build(tiny_word_pieces(**{"normalizer.lowercase": False}))[0]
    assert cased.encode("Café cafe CAFE") == [2, 7, 6, 1, 3]


@pytest.mark.parametrize(("flags", "ids"), [([], "2 4 3"), (["--no-eos"], "2 4")])
def test_the_command_can_leave_out_the_end_token(write, flags, ids):
    arguments = [str(write(tiny_word_pieces())), "play", "--ids", *flags]
    assert CliRunner().invoke(tokenize, arguments).output == f"{ids}\n"


def test_phi3_drops_whitespace_after_its_markers(build):
    tokenizer, _ = build(tiny_spm(*PHI_MARKERS), "phi3")
    got = spellings(tokenizer, "<|user|>\nHi<|end|>\n<|assistant|>\n", special=True)
    assert got == ["<|user|>", "▁Hi", "<|end|>", "<|assistant|>"]


def test_user_defined_tokens_match_longest_first_with_no_space_prefix(write):
    keys = tiny_spm("<b>", "<b><i>", "  ", "\n")
    keys["token_type"][3:7] = [4] * 4
    with ModelFile(write(keys)) as file:
        tokenizer = Tokenizer(file, space_prefix=False)
    text = "a<b><i>  \n<b> the"
    assert spellings(tokenizer, text) == ["a", "<b><i>", "  ", "\n", "<b>", "▁the"]
    assert tokenizer.decode(tokenizer.encode(f" {text}")) == f" {text}"


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("llama-bpe", "1234 whole\nwhole", "123 4 Ġ w h o l e Ċ whole"),
        ("dbrx", "whole", "w h o l e"),
        ("gpt-2", "1234aB", "1234 aB"),
        ("smollm", "1234aB", "1 2 3 4 aB"),
        ("tekken", "1234aB a's", "1 2 3 4 a B Ġa ' s"),
        ("gpt-4o", "1234aB\na's", "123 4 a B Ċ a' s"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_way(build, pre, text, expected):
    assert spellings(build(tiny_bpe(pre=pre))[0], text) == expected.split()


def test_an_unknown_pre_tokenizer_is_named_and_can_be_overridden_or_supplied(write):
    path = write(tiny_bpe(pre="novel"))
    with pytest.raises(ModelError, match=r"'novel'.*--override-kv.*overrides=.*`tokenizer` hook"):
        vocabularies.load(path)
    assert vocabularies.load(path, {"tokenizer.ggml.pre": "smollm"})[0].encode("12") == [49, 50]
    with ModelFile(path) as file:
        own = Tokenizer(file, pre_tokenizer=PreTokenizer(r"\d\d", normalize="NFC"))
        broken = Tokenizer(file, pre_tokenizer=PreTokenizer("("))
    assert spellings(own, "123e\u0301") == ["12", "3", "Ã©"]
    with pytest.raises(PluginError, match="pattern"):
        broken.encode("a")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (tiny_spm(model="rwkv"), "'rwkv'"),
        (tiny_spm(tokens=None), "tokens"),
        (tiny_spm(tokens=[1, 2]), "array of strings"),
        (tiny_spm(tokens=["a" * 2000]), "2000 characters"),
        (tiny_spm(tokens=["a"] * 512), "byte token"),
        (tiny_spm(scores=[0.0]), "1 values for 512"),
        (tiny_spm(scores=[float("nan")] * 512), "not a number"),
        (tiny_spm(token_type=[1]), "1 values for 512"),
        (tiny_spm(token_type=[257] * 512), "token type"),
        (tiny_spm(token_type=[1.5] * 512), "token type"),
        (tiny_spm(eos_token_id=512), "eos_token_id is 512"),
        (tiny_spm(bos_token_id="1"), "bos_token_id"),
        (tiny_spm(add_bos_token="yes"), "add_bos_token"),
        (tiny_spm(rstrip_token_ids=[512]), "rstrip_token_ids"),
        (tiny_spm(prepend_scheme="often"), "prepend_scheme"),
        (tiny_spm(model="t5", precompiled_charsmap=[0, 4, 0, 0, *[100] * 1030]), "damaged"),
        (tiny_word_pieces(tokens=["a"] * 11), "unknown_token_id"),
        (tiny_bpe(merges=None), "merges"),
        *((tiny_bpe(merges=[bad]), "merges") for bad in ("Hi", "x y", "H i !", " Hi", "who le")),
    ],
)
def test_bad_metadata_is_refused_at_load(build, keys, cause):
    with pytest.raises(ModelError, match=cause):
        build(keys)


def test_a_file_without_types_or_scores_still_tokenizes(build):
    bare, full = build(tiny_spm(token_type=None, scores=None))[0], build(tiny_spm())[0]
    assert bare.encode("Hello world\n</s>") == full.encode("Hello world\n</s>")


def test_a_character_that_the_vocabulary_lacks_is_not_dropped(build):
    keys = tiny_bpe()
    keys["tokens"][4] = "other"
    with pytest.raises(InputError, match=r"U\+0004"):
        build(keys)[0].encode("é a\x04b")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.encode("a\udc80"), r"U\+DC80"),
        (lambda t: t.encode(b"a"), "must be a string"),
        (lambda t: t.encode("a", bos="no"), "bos"),
        (lambda t: t.encode("a", eos="no"), "eos"),
        (lambda t: t.encode("a" * (4 << 20) + "a"), "limit is 4194304"),
        (lambda t: t.decode([512]), "0 to 511"),
        (lambda t: t.decode([1, True]), "whole number"),
        (lambda t: t.decode(7), "list"),
        (lambda t: t.token(-1), "0 to 511"),
        (lambda t: t.decoder(strip_prefix=True).push(-1), "0 to 511"),
    ],
)
def test_bad_input_is_refused_by_name(build, call, cause):
    with pytest.raises(InputError, match=cause):
        call(build(tiny_spm())[0])


@pytest.mark.parametrize("keys", [tiny_spm(), tiny_bpe()], ids=["spm", "bpe"])
def test_a_megabyte_word_round_trips(build, keys):
    tokenizer, word = build(keys)[0], "assistant" * 120_000
    assert tokenizer.decode(tokenizer.encode(word)) == word


@pytest.mark.parametrize("pre", sorted({pre: name for name, pre in KNOWN.items()}.values()))
def test_long_runs_of_spaces_and_capitals_round_trip(build, pre):
    tokenizer, text = build(tiny_bpe(pre=pre))[0], " " * 50_000 + "A" * 50_000
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_threads_can_share_the_first_encode(build):
    tokenizer, _ = build(tiny_spm())
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(tokenizer.encode, ["Hi"] * 8))
    assert found == [[1, tokenizer.token_id("▁Hi")]] * 8


def test_a_fork_waits_for_another_threads_first_encode(write):
    script = """
import faulthandler, os, sys, threading, time
from nopal.files import ModelFile
from nopal.text import Tokenizer
tokenizer, importing = Tokenizer(ModelFile(sys.argv[1])), threading.Event()
class Watch:
    def find_spec(self, name, *_):
        if name == "tokenizers.models":
            importing.set()
sys.meta_path.insert(0, Watch())
sys.addaudithook(lambda event, _: event == "exec" and importing.is_set() and time.sleep(0.01))
threading.Thread(target=tokenizer.encode, args=["Hi"]).start()
assert importing.wait(60)
if os.fork() == 0:
    faulthandler.dump_traceback_later(20, exit=True)
    os._exit(tokenizer.decode(tokenizer.encode("Hi there")) != "Hi there")
sys.exit(os.wait()[1] != 0)
"""
    command = [sys.executable, "-W", "ignore", "-c", script, write(tiny_bpe())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_library_is_imported_late_and_survives_fork_quietly(write):
    script = """
import os, sys
from nopal.files import ModelFile
from nopal.text import Tokenizer
tokenizer = Tokenizer(ModelFile(sys.argv[1]))
assert not {"tokenizers", "jinja2"} & set(sys.modules)
ids = tokenizer.encode("Hi there " * 5000)
if os.fork() == 0:
    os._exit(tokenizer.encode("Hi there " * 5000) != ids)
sys.exit(os.wait()[1] != 0)
"""
    command = [sys.executable, "-W", "ignore", "-c", script, write(tiny_bpe())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
