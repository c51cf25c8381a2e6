import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nopal.errors import InputError
from nopal.textfile import read_text

TEXTS = ["", "a", "¿Qué es un nopal?\n\nUn cactus 🌵\n", "仙人掌一\nкактус"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_marked_encoding_and_line_end_gives_the_same_text(text, ending):
    saved = text.replace("\n", ending)
    assert read_text(saved.encode()) == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert read_text(f"\ufeff{saved}".encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf16_is_read_when_it_starts_with_a_latin_letter(encoding):
    assert read_text(TEXTS[2].encode(encoding)) == TEXTS[2]
    assert read_text("b+ к\x1b".encode(encoding)) == "b+ к\x1b"  # which is valid UTF-8 too


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_text_is_read_as_it_was_written(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert read_text(text.encode(encoding)) == text
    latin = f"ca{text}"
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read_text(latin.encode(encoding)) == latin


@pytest.mark.parametrize("text", ["$b", "+/v8 a", "# coding: latin-1\né", "\x07m"])
def test_utf8_that_looks_like_something_else_is_utf8(text):
    assert read_text(text.encode()) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\ntwo\ncafé au lait".encode("cp1252"), "not UTF-8 text: line 3 has the byte 0xE9"),
        (codecs.BOM_UTF16_LE + b"a\0\n\0b", "not UTF-16-LE text: line 2 has the byte 0x62"),
        ("café".encode("cp1252"), "line 1 has the byte 0xE9"),
        (codecs.BOM_UTF8 + b"\n\ncaf\xe9", "line 3 has the byte 0xE9"),
        (b"one stray \0 byte", "NUL bytes"),
        (b"GGUF\3\0\0\0", "NUL bytes"),
    ],
)
def test_anything_else_is_refused_with_the_files_name(tmp_path, data, message):
    path = tmp_path / "mi señal.txt"
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"mi señal.txt is .*{message}"):
        read_text(path)


@pytest.mark.posix
def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path, reason in ((tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(InputError, match=f"cannot read {path}: {reason}"):
            read_text(str(path))
