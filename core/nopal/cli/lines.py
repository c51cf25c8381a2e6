"""What the user types in a chat."""

import re
import sys

import click

from nopal import host
from nopal.cli import terminal

QUOTES = '"""'
_OPENING = re.compile(rf"\s*(/system |/set system )?\s*{QUOTES}")


def edit_lines() -> None:
    if not host.edit_lines():
        terminal.note("Warning: this Python has no readline, so lines cannot be edited or recalled")


def read_message() -> tuple[str, bool]:
    """The text, and whether all of it was in triple quotes, and so is not a command."""
    text = _read_line(">>> ")
    if opening := _OPENING.match(text):
        text = text[opening.end() :]
        while not text.rstrip().endswith(QUOTES):
            text += "\n" + _read_line("... ")
        text = text.rstrip().removesuffix(QUOTES).strip("\n")
        return (opening[1] or "") + text, not opening[1]
    while text.endswith("\\"):
        text = text[:-1] + "\n" + _read_line("... ")
    return text, False


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    click.echo(prompt, nl=False, err=True)  # input() would put it among the replies
    return input()
