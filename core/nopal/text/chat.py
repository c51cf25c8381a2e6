"""A conversation to the ids of a prompt."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

from nopal.errors import InputError, NopalError, PluginError
from nopal.files import ModelFile
from nopal.text.file_format import FileFormat
from nopal.text.messages import Message, Tool, read_messages, read_tools
from nopal.text.tokenizer import Marker, Tokenizer, check_length, checked_text
from nopal.text.tools import ToolSyntax, as_plain_turns, with_valid_ids

Part = str | Marker
Format = Callable[[Sequence[Message], Sequence[Tool]], Iterable[Part]]

# Stands for the content of a message. No input can forge it: lone surrogates are refused.
_SLOT = re.compile("\ud801([0-9]{1,6})\ud801")


class ChatTemplate:
    """A chat format, with the tokens that end a reply and the syntax of its tool calls.

    `format(messages, tools)` yields the prompt as strings and Markers, ending where the reply
    starts. BOS is added if the file asks for it. `end_tokens` are spellings to add to the end
    tokens that the file declares and the usual ones that it has.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        format: Format,
        *,
        end_tokens: Iterable[str] = (),
        tool_syntax: ToolSyntax | None = None,
    ) -> None:
        extra = (id for id in map(tokenizer.token_id, end_tokens) if id is not None)
        self.end_tokens: frozenset[int] = tokenizer._vocabulary.ends.union(extra)
        self.tool_syntax = tool_syntax
        self._tokenizer = tokenizer
        self._format = format
        self._plain_tools = tool_syntax is None
        self._bos: bool | None = None

    @classmethod
    def from_file(
        cls,
        file: ModelFile,
        tokenizer: Tokenizer,
        *,
        stock: Sequence["ChatTemplate"] = (),
        tool_syntax: ToolSyntax | None = None,
    ) -> "ChatTemplate":
        """The file's Jinja template. If it is missing or broken, only `encode` fails.

        `stock` lists a family's own formats. The first stands in for a missing template, and any
        of them for a template that writes the same prompts. `tool_syntax` is the Jinja's.
        """
        own = FileFormat(file, tokenizer)
        if stock and own.missing:
            return stock[0]
        for template in stock:
            if own.agrees_with(template._format):
                template = copy.copy(template)
                template._bos = own.writes_bos or None
                return template
        return cls(tokenizer, own, tool_syntax=tool_syntax)

    def with_generic_tools(self) -> Self:
        """This template if it has a tool syntax, or else one that asks for calls in plain words."""
        if self.tool_syntax is not None:
            return self
        template = copy.copy(self)
        template.tool_syntax = ToolSyntax(self._tokenizer)
        return template

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        replies: Mapping[str, Sequence[int]] | None = None,
    ) -> list[int]:
        """The prompt, ready for the reply.

        `replies` maps the text of earlier replies to the ids that the model generated for them.
        Those ids are used again, so that the prompt starts with what the cache holds.
        """
        turns, offered = read_messages(messages), read_tools(tools)
        if offered and self.tool_syntax is None:
            raise InputError(
                "this model has no tool format, so it cannot choose among tools; leave `tools` "
                "out, force a call with `tool_choice`, or use a model that was trained for tools"
            )
        if self._plain_tools or self.tool_syntax is None:
            turns, offered = as_plain_turns(turns, offered), []
        else:
            turns = with_valid_ids(turns, self.tool_syntax)
        parts = self._render(turns, offered)
        check_length("the prompt", sum(len(p) if isinstance(p, str) else 1 for p in parts))
        spliced = self._spliced(parts, turns, offered, replies) if replies else None
        for part in parts:
            if isinstance(part, str):
                checked_text("the prompt", part)
        ids = self._tokenizer._ids(spliced or parts, chat=True)
        return self._tokenizer._with_bos(ids, self._bos)

    def _render(self, turns: Sequence[Message], tools: Sequence[Tool]) -> list[Part]:
        """The format's output, with adjacent strings joined."""
        parts: list[Any] = []
        try:
            for is_text, group in groupby(self._format(turns, tools), lambda p: isinstance(p, str)):
                run = list(group)
                parts += ["".join(map(str, run))] if is_text else run
            if wrong := [part for part in parts if not isinstance(part, str | Marker)]:
                raise TypeError(f"it yielded a {type(wrong[0]).__name__}, not a str or a Marker")
        except NopalError:
            raise
        except Exception as error:
            name = getattr(self._format, "__module__", None)
            raise PluginError(
                f"hook 'chat_template': the format from {name} failed: {error!r}"
            ) from error
        return [part for part in parts if part]

    def _spliced(
        self,
        plain: list[Part],
        turns: Sequence[Message],
        tools: Sequence[Tool],
        replies: Mapping[str, Sequence[int]],
    ) -> list[Part | list[int]] | None:
        """The prompt with generated ids in it, unless the format rewrites earlier replies."""
        known = {
            str(index): ids
            for index, turn in enumerate(turns)
            if turn.role == "assistant" and (ids := self._generated(turn.content, replies))
        }
        if not known:
            return None
        slotted = [
            replace(turn, content=f"\ud801{index}\ud801") if str(index) in known else turn
            for index, turn in enumerate(turns)
        ]
        # A format may put a space before a past reply that it leaves to the model in a new one.
        ending = plain[-1] if plain and isinstance(plain[-1], str) else ""
        gap = ending[len(ending.rstrip(" ")) :]
        spliced: list[Part | list[int]] = []
        as_text: list[Part] = []
        for part in self._render(slotted, tools):
            if isinstance(part, str):
                *pairs, part = _SLOT.split(part)
                for before, index in zip(pairs[::2], pairs[1::2], strict=True):
                    if index not in known:
                        return None
                    spliced += before.rstrip(" ") + gap, known[index]
                    as_text += before, turns[int(index)].content
            spliced.append(part)
            as_text.append(part)
        return spliced if _without_whitespace(as_text) == _without_whitespace(plain) else None

    def _generated(self, text: str, replies: Mapping[str, Sequence[int]]) -> list[int]:
        """The reply's ids without its end token, or none if a stop string cut its text short."""
        ids = [self._tokenizer._checked(id) for id in replies.get(text, ())]
        if ids and ids[-1] in self.end_tokens:
            ids.pop()
        return ids if self._tokenizer.decode(ids).strip() == text.strip() else []


def _without_whitespace(parts: Iterable[Part]) -> str:
    return "".join("".join(p if isinstance(p, str) else p.spelling for p in parts).split())
