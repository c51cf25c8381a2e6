"""Text and JSON from arguments, files and pipes."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import click

from nopal import host
from nopal.cli import terminal
from nopal.errors import InputError
from nopal.textfile import read_text

MAX_BYTES = 32 << 20
PIPE_PATIENCE = 2.0  # seconds


def argument(text: str, name: str) -> str:
    """Typed text. Bytes that the locale cannot decode, as under LANG=C, are taken as UTF-8."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text; check the terminal's encoding") from None


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """A file, or with `-` the standard input. A failure to read it is an InputError."""
    if path == "-" and sys.stdin is None:
        raise InputError("the standard input is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {_name(path)}: {error.strerror}") from error


def read_file(path: str) -> str:
    """The text of a file, or with `-` of the standard input."""
    with opened(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{_name(path)} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return read_text(data, _name(path))


def image_part(path: str) -> dict[str, Any]:
    """A message's part that holds the file itself, so that a saved chat does too."""
    import base64

    from nopal import images

    data = images.read_bytes(path, "--image")
    kind = images.opened(data, path).get_format_mimetype()  # type: ignore[attr-defined]
    url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(
    messages: list[dict[str, Any]], text: str, images: Sequence[dict[str, Any]] = ()
) -> list[dict[str, Any]]:
    content = [*images, {"type": "text", "text": text}] if images else text
    return [*messages, {"role": "user", "content": content}]


def read_json(path: str, key: str) -> Any:
    """A JSON file's list, which may also be under `key`, as in a request to OpenAI's API."""
    value = parse_json(read_file(path), _name(path))
    if isinstance(value, dict) and value.keys() == {key}:
        value = value[key]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f'{_name(path)} must hold a list of objects, or {{"{key}": LIST}} alone')
    return value


def read_schema(source: str) -> Any:
    """A schema that is written out, or the file that holds one."""
    if source.lstrip().startswith("{") and not os.access(source, os.F_OK):
        return parse_json(argument(source, "--json-schema"), "--json-schema")
    return parse_json(read_file(source), _name(source))


def on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def piped(*, wait: bool) -> str | None:
    """What is piped in, if anything is.

    ssh and many job runners leave a pipe open and never write to it. So a command that has other
    input gives up on a silent pipe, and says so. It gets None, and must end with `check_late`.
    """
    if sys.stdin is None or on_terminal():
        return ""
    if not wait and not _has_data(PIPE_PATIENCE):
        terminal.note("Warning: going on without the standard input, which is silent; -f - waits")
        return None
    return read_file("-")


def check_late() -> None:
    """Fail if the pipe that was silent has text by now: the reply was made without it."""
    if _has_data(0) and os.read(sys.stdin.fileno(), 1 << 16).strip():
        raise InputError(
            f"text came on the standard input after more than {PIPE_PATIENCE:.0f} seconds, and the "
            "reply was made without it; run again with -f -, which waits for it"
        )


def _has_data(patience: float) -> bool:
    try:
        return host.has_input(sys.stdin.fileno(), patience)
    except (OSError, ValueError):  # it is in memory, with no descriptor
        return True


def _name(path: str) -> str:
    return "the standard input" if path == "-" else path


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two different values")
    return found


def texts(given: Sequence[str], file: str | None, noun: str) -> list[str]:
    """The arguments, and the lines of a file or a pipe that are not blank."""
    found = [argument(text, f"a {noun}") for text in given]
    if file is not None or not (given or on_terminal()):
        found += [line for line in read_file(file or "-").split("\n") if line.strip()]
    if not found:
        raise click.UsageError(f"there is no {noun}; give some as arguments, with -f or on a pipe")
    return found


def numbered(error: InputError, noun: str, start: int = 0) -> InputError:
    """The library's message about one of `texts`, which are counted from 1 over the whole input."""
    message = re.sub(rf"{noun}s\[(\d+)]", lambda at: f"{noun} {start + int(at[1]) + 1}", str(error))
    return InputError(message.replace("truncate=True", "--truncate"))
