"""A conversation on a terminal."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from nopal.cli import inputs, replies, terminal
from nopal.errors import ContextError, InputError, OutOfMemoryError

if TYPE_CHECKING:
    from nopal import Model, Stats

_HELP = """\
/reset  forget the conversation, but for its system message
/drop   from now on, leave out the oldest turns when the context is full
/exit   leave, as Ctrl-D does
Ctrl-C stops a reply. A line that ends in \\ continues on the next."""
_WHEN_FULL = "/reset starts again, and /drop leaves out the oldest turns"


class Chat:
    def __init__(
        self, model: Model, messages: list[dict[str, Any]], options: dict[str, Any]
    ) -> None:
        self._model = model
        self._session = model.session()
        self._messages = messages
        self._options = options

    def run(self) -> None:
        # A bad option or a broken template should not wait for the user's first message.
        self._session.chat(self._asking("Hi"), stream=True, **self._options).close()
        _edit_lines()
        _remark(f"{self._model.architecture}, context {self._model.context}. /help lists commands.")
        while True:
            try:
                text = _read_message()
                if text.strip() in ("/exit", "/quit", "/bye"):
                    return
                if re.fullmatch(r"/([a-z]+|\?)", text.strip()):
                    self._command(text.strip())
                elif text.strip():
                    self._turn(text)
            except EOFError:
                terminal.note()
                return
            except KeyboardInterrupt:
                _remark("\nCtrl-D or /exit leaves.")
            except ContextError as error:
                advice = _WHEN_FULL if self._can_drop() else "Shorten it, or use a larger -c"
                terminal.note(
                    f"Error: with that message the chat needs {error.needed} tokens, but the "
                    f"context holds {error.context}. {advice}."
                )
            except (InputError, OutOfMemoryError) as error:
                terminal.note(f"Error: {error}")

    def _asking(self, text: str) -> list[dict[str, Any]]:
        return [*self._messages, {"role": "user", "content": text}]

    def _can_drop(self) -> bool:
        turns = any(message["role"] == "user" for message in self._messages)
        return turns and not self._options.get("drop_old_turns")

    def _command(self, name: str) -> None:
        if name in ("/reset", "/clear"):
            self._messages = [m for m in self._messages if m["role"] in ("system", "developer")]
            self._session.reset()
            _remark("The conversation is forgotten.")
        elif name == "/drop":
            self._options["drop_old_turns"] = True
            _remark("The oldest turns will be left out when the context is full.")
        else:
            terminal.note(_HELP if name in ("/help", "/?") else f"There is no {name}.\n{_HELP}")

    def _turn(self, text: str) -> None:
        asked = self._asking(text)
        stream = self._session.chat(asked, stream=True, **self._options)
        with suppress(KeyboardInterrupt):
            replies.stream_text(stream)
        reply = stream.reply
        if reply.text or reply.finish_reason != "cancelled":
            self._messages = [*asked, reply.message]
        if reply.finish_reason == "cancelled":
            _remark("\nStopped, and that message is forgotten." if not reply.text else "Stopped.")
        else:
            self._warn(reply.stats, cut=reply.finish_reason == "length")
        if reply.tokens or reply.finish_reason != "cancelled":
            _remark(f"[{replies.stats_line(reply.stats, self._model.context)}]")

    def _warn(self, stats: Stats, *, cut: bool) -> None:
        if stats.dropped_messages:
            terminal.note(f"Warning: {replies.dropped_line(stats)}")
        if cut and replies.used(stats) >= self._model.context:
            advice = f"; {_WHEN_FULL}" if self._can_drop() else ""
            terminal.note(f"Warning: the reply filled the context of {self._model.context}{advice}")


def _edit_lines() -> None:
    try:
        import readline  # which input() then uses
    except ImportError:
        terminal.note("Warning: this Python has no readline, so lines cannot be edited or recalled")
        return
    if "libedit" not in (readline.__doc__ or ""):
        # A paste of several lines is one message, and 8-bit text is text under LC_ALL=C too.
        for setting in ("enable-bracketed-paste on", "convert-meta off", "output-meta on"):
            readline.parse_and_bind(f"set {setting}")


def _read_message() -> str:
    lines = [_read_line(">>> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], _read_line("... ")]
    return inputs.argument("\n".join(lines), "that message")


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    click.echo(prompt, nl=False, err=True)  # input() would put it among the replies
    return input()


def _remark(text: str) -> None:
    click.secho(terminal.harmless(text), dim=True, err=True)
