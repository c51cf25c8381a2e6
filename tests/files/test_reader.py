"""The reader against the `gguf` package's writer, and on files that are not what they claim."""

import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st

import nopal
import raw_gguf as raw
from nopal.files import ModelFile
from nopal.testing import tiny_model

SCALARS = {
    **{Kind[f"UINT{n}"]: st.integers(0, 2**n - 1) for n in (8, 16, 32, 64)},
    **{Kind[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{Kind[f"FLOAT{n}"]: st.floats(width=n, allow_nan=False) for n in (32, 64)},
    Kind.BOOL: st.booleans(),
    Kind.STRING: st.text(),
}
VALUES = st.one_of(
    *(st.tuples(values, st.just(kind), st.none()) for kind, values in SCALARS.items()),
    *(
        st.tuples(st.lists(values, min_size=1), st.just(Kind.ARRAY), st.just(kind))
        for kind, values in SCALARS.items()
    ),
)
NAMES = st.text(min_size=1, max_size=12)
TENSORS = st.tuples(
    st.sampled_from(gguf.GGMLQuantizationType), st.lists(st.integers(1, 3), min_size=1, max_size=4)
)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(NAMES, VALUES), st.dictionaries(NAMES, TENSORS), st.integers(3, 9))
def test_reads_what_the_gguf_package_writes(tmp_path_factory, metadata, tensors, power):
    path, expected = tmp_path_factory.getbasetemp() / "written.gguf", {}
    writer = gguf.GGUFWriter(path, "any")
    writer.add_custom_alignment(2**power)
    for name, value in metadata.items():
        writer.add_key_value(name, *value)
    for seed, (name, (kind, (*outer, blocks))) in enumerate(tensors.items()):
        values, size = gguf.GGML_QUANT_SIZES[kind]
        data = np.random.default_rng(seed).integers(0, 256, (*outer, blocks * size), np.uint8)
        writer.add_tensor(name, data, raw_dtype=kind)
        expected[name] = kind, (*outer, blocks * values), data.tobytes()
    finish(writer)
    with ModelFile(path) as file:
        assert len(file.metadata) == len(metadata) + 2
        for name, (value, _, inner) in metadata.items():
            assert (file.metadata[name] if inner is None else list(file.metadata[name])) == value
        found = {name: (t.type, t.shape, t.raw().tobytes()) for name, t in file.tensors.items()}
    assert found == expected


def test_the_largest_real_vocabularies_are_within_the_limits(tmp_path):
    tokens = tuple(f"▁tok{i}" for i in range(262_144))
    merges = tuple(f"▁to k{i}" for i in range(520_000))
    keys = [
        raw.key(name, 9, raw.array(8, len(items), b"".join(map(raw.text, items))))
        for name, items in (("tokens", tokens), ("merges", merges))
    ]
    keys += [raw.key(name, 9, raw.array(6, 262_144, bytes(4 * 262_144))) for name in "ab"]
    (tmp_path / "m").write_bytes(raw.file(keys))
    with ModelFile(tmp_path / "m") as file:
        assert (file.metadata["tokens"], file.metadata["merges"]) == (tokens, merges)


def one(kind, data):
    return raw.file([raw.key("k", kind, data)])


REFUSALS = [
    ("is empty", b""),
    ("cut short", b"GG"),
    ("web page", b"\xef\xbb\xbf\n<!DOCTYPE html><html>"),
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"),
    ("old GGML", b"tjgg\3\0\0\0"),
    ("safetensors", struct.pack("<Q", 9) + b'{"a": {}}'),
    ("not a GGUF", b"PK\3\4"),
    ("version 1", raw.file(version=1)),
    ("big-endian", raw.file(version=3 << 24)),
    ("tensors; the limit", raw.file(counts=(2**63, 0))),
    ("keys; the limit", raw.file(counts=(0, 2**63))),
    ("cut short or corrupt", one(8, struct.pack("<Q", 2**64 - 1))),
    ("cut short or corrupt", one(9, raw.array(6, 2**40))),
    ("cut short or corrupt", one(9, raw.array(8, 1, struct.pack("<Q", 2**40)))),
    ("strings; the limit", one(9, raw.array(8, 2**40))),
    ("nested arrays; the limit", one(9, raw.array(9, 2**40))),
    ("levels of nested", one(9, raw.array(9, 1) * 5000)),
    ("unknown type 13", one(13, b"")),
    ("unknown type 13", one(9, raw.array(13, 0))),
    ("in one name", raw.file([raw.key("k" * 2000, 0, b"\0")])),
    ("'k' twice", raw.file([raw.key("k", 0, b"\0")] * 2)),
    ("general.alignment", raw.file([raw.key("general.alignment", 0, b"\0")])),
    ("dimensions", raw.file([], [raw.tensor("t", [1] * 5)])),
    ("an extent", raw.file([], [raw.tensor("t", [2**62, 4])])),
    ("an extent", raw.file([], [raw.tensor("t", [0])])),
    ("cut short", raw.file([], [raw.tensor("t", [2**24] * 4)])),
    ("cut short", raw.file([], [raw.tensor("t", [8], offset=2**64 - 32)], 64)),
    ("tensor type 31", raw.file([], [raw.tensor("t", [32], 31)], 64)),
    ("whole Q4_0 blocks", raw.file([], [raw.tensor("t", [33], 2)], 64)),
    ("misaligned", raw.file([], [raw.tensor("t", [8], offset=4)], 64)),
    ("overlapping", raw.file([], [raw.tensor("t", [9]), raw.tensor("u", [8], offset=32)], 64)),
    ("'t' twice", raw.file([], [raw.tensor("t", [8]), raw.tensor("t", [8], offset=32)], 64)),
]


@pytest.mark.parametrize(("message", "data"), REFUSALS, ids=[name for name, _ in REFUSALS])
def test_a_bad_file_is_refused_with_its_cause(tmp_path, message, data):
    (tmp_path / "m.gguf").write_bytes(data)
    for load in (nopal.load, nopal.load_tokenizer):
        with pytest.raises(nopal.ModelError, match=message):
            load(tmp_path / "m.gguf")


def test_a_folder_or_a_pipe_is_refused(tmp_path):
    with pytest.raises(nopal.ModelError, match="folder"):
        nopal.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(nopal.ModelError, match="pipe"):
        ModelFile(tmp_path / "pipe")


def test_a_file_cut_anywhere_says_so(tmp_path):
    path = tiny_model("llama").write(tmp_path / "m.gguf")
    for size in [path.stat().st_size - 1, *range(20_000, 100, -97), *range(100, 0, -1)]:
        os.truncate(path, size)
        with pytest.raises(nopal.ModelError, match="cut short"):
            ModelFile(path)


def test_a_file_that_shrinks_while_its_header_is_read_is_an_error(tmp_path, monkeypatch):
    path, read = tmp_path / "m", os.preadv
    path.write_bytes(one(9, raw.array(8, 100_000, raw.text("word") * 100_000)))

    def read_then_cut(*arguments):
        count = read(*arguments)
        os.truncate(path, 500_000)
        return count

    monkeypatch.setattr(os, "preadv", read_then_cut)
    with pytest.raises(nopal.ModelError, match="cut short while it was open"):
        ModelFile(path)


def test_shards_share_the_limits(tmp_path):
    for number in range(2):
        keys = [raw.key("split.count", 0, b"\2"), raw.key("split.no", 0, bytes([number]))]
        keys += [raw.key(f"k{i}", 0, b"\0") for i in range(10_000)]
        (tmp_path / f"m-0000{number + 1}-of-00002.gguf").write_bytes(raw.file(keys))
    with pytest.raises(nopal.ModelError, match="20004 metadata keys"):
        ModelFile(tmp_path / "m-00001-of-00002.gguf")


def test_a_loaded_model_outlives_its_file(tmp_path):
    path = tiny_model("llama").write(tmp_path / "m.gguf")
    with nopal.load(path) as model:
        expected = model.session().eval([1, 5, 9])
    with nopal.load(path) as model:
        for harm in (lambda: os.truncate(path, 0), lambda: tiny_model("llama", seed=1).write(path)):
            harm()
            assert np.array_equal(model.session().eval([1, 5, 9]), expected)
            assert np.isfinite(model.embed("Hello")).all()


ODD_STRINGS = [b"", b"\0", b"a\0", b"\0" * 7, b"\1" + b"\0" * 7 + b"a", b"x" * 256, b"x" * 257]


@pytest.mark.parametrize("odd", [b"ordinary", *ODD_STRINGS])
def test_a_vocabulary_is_read_string_for_string(tmp_path, odd):
    rng = np.random.default_rng(0)
    words = [rng.integers(1, 256, size, np.uint8).tobytes() for size in rng.integers(1, 20, 40_000)]
    for at in (7, 20_000, 20_001, 39_999):
        words[at] = odd
    data = b"".join(struct.pack("<Q", len(word)) + word for word in words)
    keys = [raw.key(name, 9, raw.array(8, len(words), data)) for name in "ab"]
    (tmp_path / "m").write_bytes(raw.file(keys))
    with ModelFile(tmp_path / "m") as file:
        expected = tuple(word.decode(errors="replace") for word in words)
        assert file.metadata["a"] == file.metadata["b"] == expected
