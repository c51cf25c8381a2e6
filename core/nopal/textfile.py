"""The one place that decodes a user's text files."""

import json
import os
from pathlib import Path

from nopal.errors import InputError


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
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise InputError(
            f"{name} is not {error.encoding.upper()} text: line {line} has the byte "
            f"0x{error.object[error.start]:02X}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{name} is not text: it holds NUL bytes; save it as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
