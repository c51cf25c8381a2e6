"""An image looks to the model as it looks to a person."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nopal
from nopal import images
from seeing import data_url, encoded, picture

SHOWN = picture(40, 24)


def seen(source):
    return np.asarray(images.decoded(images.opened(source, "it"), "it"), int)


def rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(SHOWN.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


def sixteen_bits():
    return encoded(Image.fromarray(np.asarray(SHOWN.convert("L"), np.uint16) * 257))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (rotated_jpeg(), SHOWN),
        (encoded(SHOWN.convert("CMYK"), "JPEG", quality=100), SHOWN),
        (encoded(SHOWN.quantize()), SHOWN.quantize()),
        (encoded(SHOWN, "WEBP", lossless=True), SHOWN),
        (
            encoded(SHOWN.quantize(), "GIF", save_all=True, append_images=[picture(40, 24, 1)]),
            SHOWN.quantize(),
        ),
        (sixteen_bits(), SHOWN.convert("L")),
        (encoded(Image.new("RGBA", (3, 2), (0, 0, 0, 0))), Image.new("L", (3, 2), 255)),
        (encoded(Image.new("LA", (3, 2), (0, 127))), Image.new("L", (3, 2), 128)),
        (encoded(Image.new("P", (3, 2), 0), transparency=0), Image.new("L", (3, 2), 255)),
    ],
    ids=["rotated", "cmyk", "palette", "webp", "animated", "16 bits", "clear", "half", "index"],
)
def test_a_file_gives_what_a_viewer_shows(data, expected):
    assert np.abs(seen(data) - np.asarray(expected.convert("RGB"))).max() <= 4


def test_every_way_to_give_one_gives_the_same(tmp_path):
    SHOWN.save(path := tmp_path / "un niño.PNG")
    url, data = data_url(SHOWN), encoded(SHOWN)
    wrapped = f"DATA:image/jpeg;BASE64,{base64.encodebytes(data).decode()}"
    unpadded = f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}"
    for source in (
        path,
        str(path),
        data,
        bytearray(data),
        url,
        wrapped,
        unpadded,
        Image.open(path),
    ):
        assert (seen(source) == np.asarray(SHOWN)).all()


def claiming(width, height):
    data = bytearray(encoded(SHOWN))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (claiming(12000, 12000), "12000 by 12000 pixels; an image has 1 to 128,000,000"),
        (claiming(90000, 90000), "too many pixels"),
        (encoded(SHOWN)[:-200], "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image of JPEG, PNG"),
        ("data:image/png,abc", "in base64"),
        ("data:image/png;base64,a", "not valid base64"),
        ("no such file.png", "No such file"),
        (7, "not int"),
    ],
    ids=range(8),
)
def test_a_bad_one_is_refused_with_its_cause(source, message):
    with pytest.raises(nopal.InputError, match=message):
        seen(source)


def test_too_many_bytes_are_refused_unread(monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 100)
    for source in (encoded(SHOWN), data_url(SHOWN)):
        with pytest.raises(nopal.InputError, match=r"larger than .*, the limit"):
            seen(source)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP"]), st.integers(0, 299), st.integers(0, 255))
def test_any_damage_gives_an_image_or_an_input_error(format, place, byte):
    data = bytearray(encoded(SHOWN, format))
    data[place % len(data)] = byte
    try:
        assert seen(data).shape[2] == 3
    except nopal.InputError as error:
        assert str(error).startswith("it ")
