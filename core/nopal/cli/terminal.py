"""All that the commands print. Text from files, hubs and models must never command a terminal."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterable, Sequence

import click

# C0 but for tab and newline, DEL, C1, line and paragraph separators, bidi embeddings, overrides
# and isolates, and lone surrogates, which could be written out as raw bytes.
_COMMANDS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Running text, with its lines and tabs. The escapes are JSON's, so JSON stays valid."""
    return _COMMANDS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def printable(value: object) -> str:
    """A name or a value on one line, with every invisible character spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def show(text: str = "") -> None:
    """A line of a result, on stdout."""
    print(harmless(text))


def show_json(value: object, indent: int | None = None) -> None:
    show(json.dumps(value, ensure_ascii=False, indent=indent, allow_nan=False))


def show_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show(indent + "  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip())


def write(text: str) -> None:
    """Part of a reply, at once. A pipe or a file gets exactly what the model wrote."""
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str = "") -> None:
    """A line that is not part of the result, on stderr."""
    print(harmless(text), file=sys.stderr, flush=True)


def remark(text: str, end: str = "\n") -> None:
    """Something that may be passed over, on stderr. A terminal shows it dim."""
    click.secho(harmless(text) + end, dim=True, err=True, nl=False)


def set_encodings() -> None:
    """Use UTF-8, except with a terminal whose locale names another encoding than ASCII."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            keep = stream.isatty() and codecs.lookup(stream.encoding).name != "ascii"
            stream.reconfigure(
                encoding=stream.encoding if keep else "utf-8",
                errors="surrogateescape" if stream is sys.stdin else "backslashreplace",
            )
