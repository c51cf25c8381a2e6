"""The requests of a batch, read a line at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from nopal.cli import inputs
from nopal.errors import InputError

_UNDECODED = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    """A request, or in `fault` why a line is not one."""

    custom_id: str | int | None
    call: str = ""  # the url and the body, as a JSON list
    fault: str = ""


def read_rows(path: str) -> Iterator[Row]:
    """A row for each line that is not blank. Messages count those lines, from 1."""
    lines = filter(None, _lines(path))
    return (_row(line, f"request {number}") for number, line in enumerate(lines, 1))


def _lines(path: str) -> Iterator[str]:
    """Stripped lines. One that is past the limit is cut to just past it."""
    with inputs.opened(path) as file:
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        text = io.TextIOWrapper(
            buffered, json.detect_encoding(buffered.peek(4)[:4]), "surrogateescape"
        )
        try:
            while line := (rest := text.readline(inputs.MAX_BYTES + 1)):
                while rest and not rest.endswith("\n"):
                    rest = text.readline(1 << 20)
                yield line if len(line) > inputs.MAX_BYTES else line.strip("\ufeff \t\n")
        except UnicodeError:
            raise InputError(f"{path} is not {text.encoding} text; save it as UTF-8") from None


def _row(line: str, name: str) -> Row:
    if len(line) > inputs.MAX_BYTES:
        return Row(None, fault=f"{name} is larger than the limit of {inputs.MAX_BYTES >> 20} MiB")
    try:
        fields = inputs.parse_json(line, name)
    except InputError as error:
        return Row(None, fault=str(error))
    id = fields.get("custom_id") if isinstance(fields, dict) else None
    if type(id) not in (str, int) or id == "":
        return Row(None, fault=f"{name} must be a JSON object with a string as its custom_id")
    if _UNDECODED.search(line):
        return Row(id, fault=f"{name} is not UTF-8 text; save the file as UTF-8")
    if str(fields.get("method", "POST")).upper() != "POST":
        return Row(id, fault=f"the method of {name} must be POST")
    if missing := [key for key in ("url", "body") if fields.get(key) is None]:
        return Row(id, fault=f"{name} has no {' and no '.join(missing)}")
    try:
        return Row(id, json.dumps([fields["url"], fields["body"]]))
    except RecursionError:
        return Row(id, fault=f"{name} is nested too deeply")
