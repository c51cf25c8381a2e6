"""Numbers of bytes, as people read and write them."""

import re
from decimal import Decimal

from nopal.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([KMGT])(I?B)?|B)?", re.ASCII)


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def parse_size(text: str) -> int:
    """The bytes in `4096`, `512M` or `1.5GiB`. `KB`, `MB`, `GB` and `TB` are powers of 1000."""
    found = _SIZE.fullmatch(text.strip().upper())
    if found is None or ("." in found[1] and not found[2]):
        raise InputError(f"{text!r} is not a size, such as 4096, 512MiB or 1.5GB")
    base = 1000 if found[3] == "B" else 1024
    return int(Decimal(found[1]) * base ** " KMGT".index(found[2] or " "))
