"""Values as models write them in calls: JSON, Python's literals, and keys without quotes.

Each function returns a value and where it ends, or raises ValueError.
"""

import json
import re
from contextlib import suppress
from typing import Any

_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_KEY = re.compile(r"[^:=,(){}\[\]]+")
_PYTHON = {"True": True, "False": False, "None": None}


def skip(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def read_json(text: str, at: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, skip(text, at))


def read_value(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """`quote` is a marker that stands on both sides of a string with no escapes."""
    at = skip(text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    with suppress(ValueError):
        return read_json(text, at)
    if found := _STRING.match(text, at):
        return _ESCAPE.sub(_unescape, found[2]), found.end()
    if text.startswith("{", at):
        return read_pairs(text, at + 1, ":", "}", quote)
    if text.startswith(("[", "("), at):
        close, items = "]" if text[at] == "[" else ")", []
        at = skip(text, at + 1)
        while not text.startswith(close, at):
            item, at = read_value(text, at, quote)
            items.append(item)
            at = _past_comma(text, at, close)
        return items, at + 1
    for word, value in _PYTHON.items():
        if text.startswith(word, at):
            return value, at + len(word)
    raise ValueError("not a value")


def read_pairs(
    text: str, at: int, sign: str, close: str, quote: str = ""
) -> tuple[dict[str, Any], int]:
    """Keys and values with `sign` between them, from after the opening bracket."""
    pairs, at = {}, skip(text, at)
    while not text.startswith(close, at):
        if text.startswith(("'", '"', quote or '"'), at):
            key, at = read_value(text, at, quote)
        elif found := _KEY.match(text, at):
            key, at = found[0].strip(), found.end()
        else:
            raise ValueError("not a key")
        if not text.startswith(sign, at := skip(text, at)):
            raise ValueError("a key has no value")
        pairs[key], at = read_value(text, at + 1, quote)
        at = _past_comma(text, at, close)
    return pairs, at + 1


def _past_comma(text: str, at: int, close: str) -> int:
    at = skip(text, at)
    if not text.startswith((",", close), at):
        raise ValueError("a comma is missing")
    return skip(text, at + 1) if text[at] == "," else at


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])
