"""The one place that decodes a user's text files."""

import math
import os
from pathlib import Path

from nopal.errors import InputError
from nopal.imports import importing

# Legacy code pages are left out: a guess among them changes letters in silence.
_UNMARKED = ["utf_16_le", "utf_16_be"]
_ENCODINGS = ["utf_8", "utf_16", "utf_32", *_UNMARKED]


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
    with importing:
        from charset_normalizer import from_bytes

        readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    for encoding in (e for reading in readings for e in reading.could_be_from_charset):
        text = data.decode(encoding)
        # Almost any bytes are valid as unmarked UTF-16, so it counts only if it is mostly Latin.
        sure = encoding not in _UNMARKED or _is_latin(text)
        if sure and "\0" not in text:
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name} is {_fault(data)}; save it as UTF-8")


def _is_latin(text: str) -> bool:
    return 2 * len(text.encode("latin-1", "ignore")) > len(text)


def _fault(data: bytes) -> str:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        if b"\0" not in data:
            line = data.count(b"\n", 0, error.start) + 1
            return f"not UTF-8 text: line {line} has the byte 0x{data[error.start]:02X}"
    return "not text, or is damaged: it holds NUL bytes that no encoding explains"
