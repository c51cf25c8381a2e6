"""The one place that decodes a user's text files."""

import codecs
import os
from pathlib import Path

from nopal.errors import InputError

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "UTF-32-LE"),
    (codecs.BOM_UTF32_BE, "UTF-32-BE"),
    (codecs.BOM_UTF16_LE, "UTF-16-LE"),
    (codecs.BOM_UTF16_BE, "UTF-16-BE"),
)


def read_text(source: str | os.PathLike[str] | bytes, name: str | None = None) -> str:
    """The text of a file or of some bytes, without a byte order mark and with \\n for line ends.

    `name` is what an error calls the source.
    """
    if isinstance(source, bytes):
        data, name = source, name or "the input"
    else:
        name = name or os.fspath(source)
        try:
            data = Path(source).read_bytes()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name} is not {encoding} text: line {line} has the byte "
            f"0x{data[error.start]:02X}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{name} is not text: it holds NUL bytes; save it as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 is certain only when it is mostly Latin: every other byte is zero.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > len(data) / 4 and min(even, odd) <= len(data) / 50:
        return "UTF-16-LE" if odd > even else "UTF-16-BE"
    return "UTF-8"
