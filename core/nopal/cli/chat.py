"""A conversation on a terminal."""

from __future__ import annotations

import json
import os
import re
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nopal.cli import inputs, lines, replies, settings, terminal
from nopal.cli.terminal import remark
from nopal.convert import atomic
from nopal.errors import ContextError, InputError, NopalError, OutOfMemoryError
from nopal.text.messages import UnreadImages, read_messages

if TYPE_CHECKING:
    from nopal import Model, Stats

_HELP = '''\
/set NAME VALUE  change an option, such as temperature or think; /set alone lists them
/system TEXT     replace the system message; /system alone shows it, /system "" removes it
/image FILE      show it an image with the next message
/save FILE       save the conversation
/load FILE       go on with a saved one
/reset           forget the conversation, but for its system message
/drop            from now on, leave out the oldest turns when the context is full
/exit            leave, as Ctrl-D does
Ctrl-C stops a reply. Put several lines between """ and """, or end each but the last with \\.'''
_WHEN_FULL = "/reset starts again, and /drop leaves out the oldest turns"
_SYSTEM = ("system", "developer")
# Any other text that starts with a slash, such as a path, is a message.
_COMMAND = re.compile(
    r"/(?:(?:set )?(system)|(set|save|load|image))\s+(.*)|/([a-z]+|\?)", re.DOTALL
)


class TerminalChat:
    def __init__(
        self,
        model: Model,
        messages: list[dict[str, Any]],
        options: dict[str, Any],
        images: list[dict[str, Any]],
    ) -> None:
        self._model, self._images = model, images  # for the next message
        self._session = model.session()
        self._messages = messages
        self._options = options

    def run(self) -> None:
        # A bad option or a broken template should not wait for the user's first message.
        self._try(self._messages, self._options)
        lines.edit_lines()
        remark(f"{self._model.architecture}, context {self._model.context}. /help lists commands.")
        while True:
            try:
                text, quoted = lines.read_message()
                text = inputs.argument(text, "that message")
                if not quoted and (found := _COMMAND.fullmatch(text.strip())):
                    name = found[1] or found[2] or found[4]
                    if name in ("exit", "quit", "bye"):
                        return
                    self._command(name, found[3] or "")
                elif text.strip():
                    self._turn(text)
            except EOFError:
                terminal.note()
                return
            except KeyboardInterrupt:
                remark("\nCtrl-D or /exit leaves.")
            except ContextError as error:
                advice = _WHEN_FULL if self._can_drop() else "Shorten it, or use a larger -c"
                terminal.note(
                    f"Error: with that message the chat needs {error.needed} tokens, but the "
                    f"context holds {error.context}. {advice}."
                )
            except (InputError, OutOfMemoryError) as error:
                terminal.note(f"Error: {error}")

    def _try(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> None:
        """Raise now what the next turn would raise for these options. Nothing is computed."""
        self._model.chat(
            inputs.asking(messages, "Hi", self._images), stream=True, **options
        ).close()

    def _can_drop(self) -> bool:
        turns = any(message["role"] == "user" for message in self._messages)
        return turns and not self._options.get("drop_old_turns")

    def _command(self, name: str, rest: str) -> None:
        match name:
            case "reset" | "clear":
                self._messages = [m for m in self._messages if m["role"] in _SYSTEM]
                self._session.reset()
                remark("The conversation is forgotten.")
            case "drop":
                self._options["drop_old_turns"] = True
                remark("The oldest turns will be left out when the context is full.")
            case "set":
                self._set(rest)
            case "system":
                self._system(rest)
            case "image":
                self._show(inputs.image_part(str(_file(name, rest))))
            case "save":
                self._save(_file(name, rest))
            case "load":
                self._load(_file(name, rest))
            case _:
                terminal.note(_HELP if name in ("help", "?") else f"There is no /{name}.\n{_HELP}")

    def _set(self, text: str) -> None:
        if not text:
            terminal.note(settings.settings_text(self._options))
            return
        name, value = settings.read_setting(text)
        options = self._options | {name: value}
        self._try([], options)
        self._options = options
        remark(f"Set {name}.")

    def _system(self, text: str) -> None:
        if not text:
            shown = [str(m["content"]) for m in self._messages if m["role"] in _SYSTEM]
            terminal.note("\n".join(shown) or "There is no system message.")
            return
        system = [{"role": "system", "content": text}] if _unquoted(text) else []
        if system:
            self._try(system, self._options)
        self._messages = [*system, *(m for m in self._messages if m["role"] not in _SYSTEM)]
        remark("Set the system message." if system else "Removed the system message.")

    def _show(self, image: dict[str, Any]) -> None:
        self._model.chat_tokens(inputs.asking([], "Hi", [image]))
        self._images.append(image)
        remark("It will see that with your next message.")

    def _save(self, path: Path) -> None:
        """The messages are the conversation. The session beside them only saves time."""
        try:
            if path.exists():
                _read_chat(path)
        except (InputError, OSError):
            raise InputError(f"{path} is not a saved chat, so it is not replaced") from None
        text = json.dumps({"messages": self._messages}, ensure_ascii=False, indent=1)
        try:
            with atomic.writing(path, replace=True) as file:
                file.write(text.encode(errors="backslashreplace") + b"\n")
        except NopalError as error:
            raise InputError(str(error)) from error
        try:
            self._session.save(_session_of(path))
        except (NopalError, OSError) as error:
            terminal.note(f"Warning: {error}; after /load the messages will be evaluated again")
        remark(f"Saved {len(self._messages)} messages to {path}.")

    def _load(self, path: Path) -> None:
        self._messages = _read_chat(path)
        try:
            if _session_of(path).exists():
                old, self._session = self._session, self._model.load_session(_session_of(path))
                old.close()
        except (NopalError, OSError) as error:
            terminal.note(f"Warning: {error}; the messages will be evaluated again")
        remark(f"Loaded {len(self._messages)} messages from {path}.")

    def _turn(self, text: str) -> None:
        asked = inputs.asking(self._messages, text, self._images)
        cancel = threading.Event()
        stream = self._session.chat(asked, stream=True, cancel=cancel, **self._options)
        # A cancel ends the reply between steps. An exception inside one could cost the cache.
        before = signal.signal(signal.SIGINT, lambda *_: cancel.set())
        try:
            replies.stream_text(stream)
        finally:
            signal.signal(signal.SIGINT, before)
        reply = stream.reply
        if reply.text or reply.finish_reason != "cancelled":
            self._messages, self._images = [*asked, reply.message], []
        if reply.finish_reason == "cancelled":
            remark("\nStopped, and that message is forgotten." if not reply.text else "Stopped.")
        else:
            self._warn(reply.stats, cut=reply.finish_reason == "length")
        if reply.tokens or reply.finish_reason != "cancelled":
            remark(f"[{replies.stats_line(reply.stats, self._model.context)}]")

    def _warn(self, stats: Stats, *, cut: bool) -> None:
        if stats.dropped_messages:
            terminal.note(f"Warning: {replies.dropped_line(stats)}")
        if cut and replies.used(stats) >= self._model.context:
            advice = f"; {_WHEN_FULL}" if self._can_drop() else ""
            terminal.note(f"Warning: the reply filled the context of {self._model.context}{advice}")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _file(command: str, text: str) -> Path:
    if not _unquoted(text) or "\0" in text:
        raise InputError(f"/{command} needs a file's name")
    return Path(os.path.expanduser(_unquoted(text))).absolute()  # noqa: PTH111 (Path's can raise)


def _session_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.session")


def _read_chat(path: Path) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = inputs.read_json(str(path), "messages")
    if messages:
        read_messages(messages, UnreadImages())
    return messages
