"""The requests of a batch, read one at a time."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple, TextIO

from nopal.cli import inputs
from nopal.errors import InputError

_UNDECODED = re.compile("[\ud800-\udfff]")
_BLANK = "\ufeff \t\n"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_CLOSING = re.compile(f"[{_BLANK}]*]")
_DECODER = json.JSONDecoder()


class Row(NamedTuple):
    """A request, or in `fault` why a line is not one."""

    custom_id: str | int | None
    call: str = ""  # the url and the body, as a JSON list
    fault: str = ""


def read_rows(path: str) -> Iterator[Row]:
    """A row for each line that is not blank, or each item of an array. Messages count from 1."""
    return (_row(text, f"request {number}") for number, text in enumerate(_texts(path), 1))


def _texts(path: str) -> Iterator[str]:
    with inputs.opened(path) as file:
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        text = io.TextIOWrapper(
            buffered, json.detect_encoding(buffered.peek(4)[:4]), "surrogateescape"
        )
        try:
            while (first := text.read(1)) and first in _BLANK:
                pass
            yield from _items(text, path) if first == "[" else filter(None, _lines(first, text))
        except UnicodeError:
            raise InputError(f"{path} is not {text.encoding} text; save it as UTF-8") from None


def _lines(start: str, text: TextIO) -> Iterator[str]:
    """Stripped lines. One that is past the limit is cut to just past it."""
    while line := start + (rest := text.readline(inputs.MAX_BYTES + 1)):
        while rest and not rest.endswith("\n"):
            rest = text.readline(1 << 20)
        yield line if len(line) > inputs.MAX_BYTES else line.strip(_BLANK)
        start = ""


def _items(text: TextIO, path: str) -> Iterator[str]:
    """The text of each item of an array whose [ has been read, with about one in memory."""
    held, place, number = "", 0, 1
    while not (closed := _CLOSING.match(held, place)):
        try:
            start = _skip(held, place)
            end = _skip(held, _DECODER.raw_decode(held, start)[1])
            if held[end : end + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", held, end)
        except (ValueError, RecursionError) as error:
            held, place = held[place:], 0
            if len(held) > inputs.MAX_BYTES or not (more := text.read(max(len(held), 1 << 16))):
                cause = getattr(error, "msg", "it is too deep or too long")
                raise InputError(
                    f"{path} starts a JSON array, but request {number} is not valid JSON of up to "
                    f"{inputs.MAX_BYTES >> 20} MiB: {cause}"
                ) from None
            held += more
            continue
        yield held[start:end]
        place, number = end + (held[end] == ","), number + 1
    for rest in chain([held[closed.end() :]], iter(lambda: text.read(1 << 16), "")):
        if rest.strip(_BLANK):
            raise InputError(
                f"{path} has more after its JSON array; give one array, or an object on each line"
            )


def _skip(text: str, place: int) -> int:
    found = _NOT_BLANK.search(text, place)
    return found.start() if found else len(text)


def _row(line: str, name: str) -> Row:
    if len(line) > inputs.MAX_BYTES:
        return Row(None, fault=f"{name} is larger than the limit of {inputs.MAX_BYTES >> 20} MiB")
    try:
        fields = inputs.parse_json(line, name)
    except InputError as error:
        return Row(None, fault=str(error))
    id = fields.get("custom_id") if isinstance(fields, dict) else None
    if type(id) is float and id.is_integer():  # as a table's column of numbers is saved
        id = int(id)
    if type(id) not in (str, int) or id == "":
        return Row(None, fault=f"{name} must be a JSON object with a string as its custom_id")
    if _UNDECODED.search(line):
        return Row(id, fault=f"{name} is not UTF-8 text; save the file as UTF-8")
    if str(fields.get("method", "POST")).upper() != "POST":
        return Row(id, fault=f"the method of {name} must be POST")
    if missing := [key for key in ("url", "body") if fields.get(key) is None]:
        return Row(id, fault=f"{name} has no {' and no '.join(missing)}")
    try:
        call = json.dumps([fields["url"], body := fields["body"]])
    except RecursionError:
        return Row(id, fault=f"{name} is nested too deeply")
    for key in ("messages", "input", "prompt") if isinstance(body, dict) else ():
        if body.get(key) is not None and _is_blank(body[key]):  # as from a table's empty cell
            return Row(id, call, f"{name} has no content in its {key}")
    return Row(id, call)


def _is_blank(value: Any) -> bool:
    """Whether a prompt, a conversation's last user message, or any of several texts is empty."""
    match value:
        case []:
            return True
        case str():
            return not value.strip()
        case [{"role": _}, *_]:
            asked = [m for m in value if isinstance(m, dict) and m.get("role") == "user"]
            return bool(asked) and _has_no_text(asked[-1].get("content"))
        case [*texts]:
            return any(isinstance(text, str) and not text.strip() for text in texts)
    return False


def _has_no_text(content: Any) -> bool:
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text", True) if isinstance(part, dict) else True for part in parts)
    return all(text is None or (isinstance(text, str) and not text.strip()) for text in texts)
