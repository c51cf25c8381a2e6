"""A conversation to the ids of a prompt."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

from nopal.errors import InputError, NopalError, PluginError
from nopal.files import ModelFile
from nopal.text import marks
from nopal.text.dialect import Dialect
from nopal.text.file_format import FileFormat
from nopal.text.messages import IMAGE, Images, Message, Tool, read_messages, read_tools
from nopal.text.style import Style
from nopal.text.thoughts import Place, ThoughtSyntax
from nopal.text.tokenizer import (
    COUNTED_EXCESS,
    FarPastContextError,
    Marker,
    Tokenizer,
    check_length,
    checked_text,
)
from nopal.text.tools import ToolSyntax
from nopal.text.turns import as_plain_turns, results_in_order, system_as_user, with_valid_ids

Part = str | Marker
Format = Callable[[Sequence[Message], Sequence[Tool]], Iterable[Part]]

# Stands for the content of a message. No input can forge it: lone surrogates are refused.
_SLOT = re.compile("\ud801([0-9]{1,6})\ud801")
_END = "\ud803"  # follows the text of a message that is to be continued


class ChatTemplate:
    """A chat format, with the tokens that end a reply and the dialect in which it is written.

    `format(messages, tools)` yields the prompt as strings and Markers, ending where the reply
    starts. BOS is added if the file asks for it. `end_tokens` are spellings to add to the end
    tokens that the file declares and the usual ones that it has. `tool_syntax` and `thoughts` come
    before what the hook `dialect` says. Without `system_role`, system text joins the next user
    turn.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        format: Format,
        *,
        end_tokens: Iterable[str] = (),
        tool_syntax: ToolSyntax | None = None,
        thoughts: ThoughtSyntax | None = None,
        system_role: bool = True,
    ) -> None:
        extra = (id for id in map(tokenizer.token_id, end_tokens) if id is not None)
        self.end_tokens: frozenset[int] = tokenizer._vocabulary.ends.union(extra)
        self.dialect = Dialect(thoughts=thoughts, calls=[tool_syntax] if tool_syntax else [])
        self._tokenizer = tokenizer
        self._format = format
        self._shows_tools = tool_syntax is not None
        self._system_role = system_role
        self._bos: bool | None = None
        self._limit: int | None = None  # a prompt of far more tokens is refused early
        self._own: FileFormat | None = None  # the template that a stock format stands in for
        self._declared = thoughts
        self._in_words = ToolSyntax(tokenizer)

    @classmethod
    def from_file(
        cls,
        file: ModelFile,
        tokenizer: Tokenizer,
        *,
        stock: Sequence["ChatTemplate"] = (),
        tool_syntax: ToolSyntax | None = None,
        thoughts: ThoughtSyntax | None = None,
        fallback: str | None = None,
    ) -> "ChatTemplate":
        """The file's Jinja template. If it is missing or broken, only `encode` fails.

        `stock` lists a family's own formats. The first stands in for a missing template, and any
        of them for a template that writes the same prompts. `tool_syntax` and `thoughts` are the
        Jinja's. `fallback` is Jinja for a file with none.
        """
        own = FileFormat(file, tokenizer, fallback)
        if stock and own.missing:
            return stock[0]
        for template in stock:
            if own.agrees_with(template._stock_parts):
                template = copy.copy(template)
                template._bos = own.writes_bos or None
                template._own = own
                template._declared = template._declared or thoughts
                template.dialect = replace(template.dialect, thoughts=template._declared)
                return template
        return cls(tokenizer, own, tool_syntax=tool_syntax, thoughts=thoughts)._speaking([])

    @property
    def call_syntaxes(self) -> Sequence[ToolSyntax]:
        """The one that is written and forced, and then the others that are read.

        A format that shows no tools is told of them in words, which ask for bare JSON.
        """
        return self.dialect.calls if self._shows_tools else (self._in_words, *self.dialect.calls)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        replies: Mapping[str, Sequence[int]] | None = None,
        think: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = False,
        images: Images | None = None,
    ) -> list[int]:
        """The prompt, ready for the reply.

        `replies` maps the text of earlier replies to the ids that the model generated for them.
        Those ids are used again, so that the prompt starts with what the cache holds.
        """
        style = Style.check(think, template_options, continue_final_message)
        turns, offered = read_messages(messages, images), read_tools(tools)
        if images and images.parts and isinstance(self._format, FileFormat):
            own = copy.copy(self._format)
            own.image_marker = images.marker
            self = copy.copy(self)
            self._format = own
        if style.continuing:
            _check_last(turns)
        if self._limit is not None and len(turns) > self._limit + COUNTED_EXCESS:
            raise FarPastContextError(len(turns), self._limit)
        turns = results_in_order(turns)
        if self._shows_tools:
            turns = with_valid_ids(turns, self.dialect.calls[0])
        else:
            turns, offered = as_plain_turns(turns, offered), []
        if not self._system_role:
            turns = system_as_user(turns)
        parts = self._prompt(turns, offered, style)
        check_length("the prompt", sum(len(p) if isinstance(p, str) else 1 for p in parts))
        spliced = self._spliced(parts, turns, offered, replies, style) if replies else None
        whole = spliced or [*parts]
        if images and images.parts:
            whole = self._with_images(whole, turns, images)
        for part in whole:
            if isinstance(part, str):
                checked_text("the prompt", part)
        ids = self._tokenizer._ids(whole, chat=True, limit=self._limit)
        return self._tokenizer._with_bos(ids, self._bos)

    # These five are shared with the runtime.

    @property
    def _source(self) -> str:
        """The text of the Jinja template, by which plugins know its dialect."""
        own = self._format if isinstance(self._format, FileFormat) else self._own
        return own.text if own else ""

    def _speaking(self, dialects: Sequence[Dialect]) -> Self:
        """A copy in which these fill in what its own dialect leaves unsaid."""
        template = copy.copy(self)
        template.dialect = dialect = Dialect._merged([self.dialect, *dialects])
        extra = map(self._tokenizer.token_id, dialect.end_tokens)
        template.end_tokens = self.end_tokens.union(id for id in extra if id is not None)
        if isinstance(self._format, FileFormat):
            template._format = own = copy.copy(self._format)
            own.dialect = dialect
            template._shows_tools |= bool(dialect.calls) and own.reads({"tools": None})
        return template

    def _replaced(self, file: ModelFile) -> "ChatTemplate":
        """The template of this file, with what the plugin knew of the model."""
        template = ChatTemplate.from_file(file, self._tokenizer, thoughts=self._declared)
        template.end_tokens |= self.end_tokens
        return template

    def _thoughts_for(self, style: Style) -> ThoughtSyntax | None:
        """The syntax of thoughts, if they are to be kept apart."""
        return self.dialect.thoughts or (ThoughtSyntax() if style.think else None)

    def _begun(self, messages: Any, style: Style, images: Images) -> tuple[Place | None, str]:
        """Where a message that is continued leaves the model, and its answer so far."""
        if not style.continuing:
            return None, ""
        last, thoughts = _check_last(read_messages(messages, images)), self._thoughts_for(style)
        answer = thoughts._begun(last)[1] if thoughts else last.content
        return ("thought", "") if answer is None else ("answer", answer)

    def _prompt(self, turns: Sequence[Message], tools: Sequence[Tool], style: Style) -> list[Part]:
        if style.continuing:
            return self._continued(turns, tools, style)
        thoughts = self.dialect.thoughts or ThoughtSyntax()
        parts = self._render(turns, tools, self._variables(style.think, style.options))
        if style.think and thoughts.prefill and not _ends_with(parts, thoughts.open):
            return _joined([*parts, *self._parts(thoughts.open + thoughts.gap)])
        if style.think is False and not thoughts.header_end:
            ending = thoughts.gap + thoughts.close + thoughts.after
            if _ends_with(parts, thoughts.open):  # the template has no switch
                return _joined([*parts, *self._parts(ending)])
            if self._declared and not self._own and not isinstance(self._format, FileFormat):
                return _joined([*parts, *self._parts(thoughts.open + thoughts.gap + ending)])
        return parts

    def _variables(self, think: bool | None, options: Mapping[str, Any]) -> dict[str, Any]:
        if think is None:
            return dict(options)
        switches = self.dialect.think_on if think else self.dialect.think_off
        return {**switches, **options, "enable_thinking": think}

    def _continued(
        self, turns: Sequence[Message], tools: Sequence[Tool], style: Style
    ) -> list[Part]:
        *earlier, last = turns
        thoughts = self._thoughts_for(style)
        thought, answer = thoughts._begun(last) if thoughts else (None, None)
        if thoughts and thought is not None and earlier:  # formats drop thoughts, so write it here
            parts = self._render(earlier, tools, self._variables(True, style.options))
            if not _ends_with(parts, thoughts.open):
                parts += self._parts(thoughts.open + thoughts.gap)
            parts.append(thought)
            if answer is not None:
                ending = thoughts.gap + thoughts.close + thoughts.after + thoughts.answer
                parts += [*self._parts(ending), answer]
            return _joined(parts)
        turns = [*earlier, replace(last, content=last.content + _END)]
        options = self._variables(style.think, style.options)
        parts = self._render(turns, tools, {**options, "add_generation_prompt": False})
        for index, part in enumerate(parts):
            if isinstance(part, str) and _END in part:
                return _joined([*parts[:index], part.partition(_END)[0]])
        raise InputError("the chat template leaves out the last message, so it cannot be continued")

    def _stock_parts(self, turns: Sequence[Message], tools: Sequence[Tool]) -> Iterable[Part]:
        return self._format(turns if self._system_role else system_as_user(turns), tools)

    def _parts(self, spelling: str) -> list[Part]:
        return marks.as_parts(self._tokenizer, marks.marked(self._tokenizer, spelling))

    def _render(
        self, turns: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any]
    ) -> list[Part]:
        """The format's output, with adjacent strings joined."""
        if isinstance(self._format, FileFormat):
            return _joined(self._format(turns, tools, options))
        given = {key: value for key, value in options.items() if key != "add_generation_prompt"}
        if self._own and given and self._own.reads(given):
            return _joined(self._own(turns, tools, options))
        try:
            parts: list[Any] = list(self._format(turns, tools))
            if wrong := [part for part in parts if not isinstance(part, str | Marker)]:
                raise TypeError(f"it yielded a {type(wrong[0]).__name__}, not a str or a Marker")
        except NopalError:
            raise
        except Exception as error:
            name = getattr(self._format, "__module__", None)
            raise PluginError(
                f"hook 'chat_template': the format from {name} failed: {error!r}"
            ) from error
        return _joined(parts)

    def _spliced(
        self,
        plain: list[Part],
        turns: Sequence[Message],
        tools: Sequence[Tool],
        replies: Mapping[str, Sequence[int]],
        style: Style,
    ) -> list[Part | list[int]] | None:
        """The prompt with generated ids in it, unless the format rewrites earlier replies."""
        known = {
            str(index): ids
            for index, turn in enumerate(turns[:-1] if style.continuing else turns)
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
        gap = "" if style.continuing else ending[len(ending.rstrip(" ")) :]
        spliced: list[Part | list[int]] = []
        as_text: list[Part] = []
        for part in self._prompt(slotted, tools, style):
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

    def _with_images(
        self, parts: Sequence[Part | list[int]], turns: Sequence[Message], images: Images
    ) -> list[Part | list[int]]:
        missing = {number for turn in turns for number in IMAGE.findall(turn.content)}
        found: list[Any] = []
        for part in parts:
            for place, piece in enumerate(IMAGE.split(part) if isinstance(part, str) else [part]):
                if place % 2 == 0:
                    found.append(piece)
                    continue
                missing.discard(piece)
                for each in images.parts[int(str(piece))]:
                    found += self._tokenizer._split(each) if isinstance(each, str) else [each]
        if missing:
            raise InputError("the chat template leaves out a message that has an image")
        return [*_joined(found)]

    def _generated(self, text: str, replies: Mapping[str, Sequence[int]]) -> list[int]:
        """The reply's ids without its end token, or none if a stop string cut its text short."""
        ids = [self._tokenizer._checked(id) for id in replies.get(text, ())]
        if ids and ids[-1] in self.end_tokens:
            ids.pop()
        return ids if self._tokenizer.decode(ids).strip() == text.strip() else []


def _check_last(turns: Sequence[Message]) -> Message:
    if turns[-1].role != "assistant" or turns[-1].tool_calls:
        raise InputError(
            "continue_final_message needs the last message to be the assistant's, with no calls"
        )
    return turns[-1]


def _joined(parts: Iterable[Part]) -> list[Part]:
    joined: list[Part] = []
    for is_text, group in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["".join(map(str, run))] if is_text else run
    return joined


def _ends_with(parts: Sequence[Part], spelling: str) -> bool:
    tail = [part[-200:] if isinstance(part, str) else part for part in parts[-4:]]
    return _without_whitespace(tail).endswith(marks.compact(spelling))


def _without_whitespace(parts: Iterable[Part]) -> str:
    return "".join("".join(p if isinstance(p, str) else p.spelling for p in parts).split())
