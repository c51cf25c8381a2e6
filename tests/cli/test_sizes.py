import pytest

from nopal.errors import InputError
from nopal.sizes import parse_size, size_text


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("4096B", 4096),
        ("512m", 536_870_912),
        ("512 MiB", 536_870_912),
        ("512MB", 512_000_000),
        (" 1.5G ", 1_610_612_736),
        ("0.3gb", 300_000_000),
    ],
)
def test_a_size_is_read_with_its_unit(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1,5G", "G", "2 gigs", "inf", "9" * 5000])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


def test_a_size_that_is_printed_can_be_read_back():
    assert [size_text(size) for size in (3 << 19, 5 << 29)] == ["1.5 MiB", "2.5 GiB"]
    assert parse_size(size_text(5 << 29)) == 5 << 29
