"""The Jinja template in a model's file, as a chat format."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from operator import add
from typing import TYPE_CHECKING, Any

from nopal.errors import InputError, ModelError, NopalError, PluginError
from nopal.files import ModelFile
from nopal.text import marks
from nopal.text.building import building
from nopal.text.dialect import Dialect
from nopal.text.messages import IMAGE, Message, Tool, image_slot
from nopal.text.parameters import flattened
from nopal.text.tokenizer import MAX_PROMPT_CHARS, Marker, Tokenizer, checked_text
from nopal.text.turns import one_call_a_turn, one_system_turn, system_as_user, taking_turns

if TYPE_CHECKING:
    from nopal.text.jinja.sandbox import Template

KEY = "tokenizer.chat_template"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)

# Lone surrogates are refused in all input, so they are free for use as marks.
_BREAK = "\ud800"  # inside a control token's spelling, keeps it text
_TRACER = "\ud802"

_SHOWS_CALLS = r"tool_calls\b|\bmessages?(\[[^]]*:[^]]*\])?\s*\|\s*tojson"

# Some templates of models that see, such as SmolVLM's, take no content that is a plain string.
_LOOPS_OVER_PARTS = r"for \w+ in \w+(\.content|\[.content.\])\s*-?%"
_TESTS_TYPE = r"\bis\s+(not\s+)?(string|iterable|sequence|mapping)"

_TURNS = [Message("user", "One"), Message("assistant", "Two"), Message("user", "Three")]
_SYSTEM = [Message("system", "Zero"), _TURNS[0]]
_FUNCTION = {"name": "f", "description": "Four", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


Options = Mapping[str, Any]
_NO_OPTIONS: Options = {}
Sample = tuple[list[Message], list[Tool], list[str | Marker]]


def check_template(given: Any) -> str:
    """A template that the caller gives in place of the file's, as an editor may have saved it."""
    source = checked_text("chat_template", given).removeprefix("\ufeff")
    if "{{" not in source and "{%" not in source:
        raise InputError(f"chat_template must be the text of a Jinja template, not {source!r:.80}")
    try:
        _compile(source, "chat_template")
    except ModelError as error:
        raise InputError(str(error)) from None
    return source


def _compile(source: str, name: str) -> "Template":
    with building:  # Jinja's caches have locks too
        from nopal.text.jinja.sandbox import Template

        return Template(source, name)


class FileFormat:
    """A second template may serve the requests that have tools. With no template and no
    `fallback`, a vocabulary that has ChatML's markers gets ChatML."""

    def __init__(self, file: ModelFile, tokenizer: Tokenizer, fallback: str | None) -> None:
        self._path = file.path
        self._tokenizer = tokenizer
        source, second = (file.metadata.get(key, "") for key in (KEY, f"{KEY}.tool_use"))
        self.missing = isinstance(source, str) and not source.strip()
        chatml = None not in map(tokenizer.token_id, ("<|im_start|>", "<|im_end|>"))
        if self.missing:
            source = fallback or (_CHATML if chatml else "")
        self.source = source if isinstance(source, str) else ""
        self.tool_source = second if isinstance(second, str) and second.strip() else self.source
        self.text = "\n".join(dict.fromkeys((self.source, self.tool_source)))
        self.dialect = Dialect()
        self.image_marker = ""
        self._compiled: dict[str, Template] = {}
        self._sampled: list[Sample] | None = None

    def __call__(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options = _NO_OPTIONS
    ) -> list[str | Marker]:
        if re.search(r"tool_calls(\[0\]|\s*\|\s*length == 1)", self.tool_source):
            messages = one_call_a_turn(messages)
        if re.search(r"\.properties\b|\[.properties.\]", self.tool_source):
            tools = [*map(_flattened, tools)]
        try:
            return self._with_system(messages, tools, options)
        except (InputError, ModelError) as error:
            # Many templates insist on taking turns, or on keys that a tool need not have.
            tidied = taking_turns(messages), [*map(_filled, tools)]
            if not tools and isinstance(error.__cause__, TypeError):  # it loops over None
                options = {**options, "tools": []}
            elif tidied == (list(messages), list(tools)):
                raise
            try:
                return self._with_system(*tidied, options)
            except NopalError:
                raise error from None

    def reads(self, options: Options) -> bool:
        """Whether the template mentions any of these variables."""
        return not options.keys().isdisjoint(re.findall(r"\w+", self.text))

    def _with_system(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> list[str | Marker]:
        """With as much of the system text in its own role as the template will take."""
        joined = one_system_turn(messages)
        first = int(joined[0].role == "system")
        tried: list[Sequence[Message]] = []
        for turns in messages, joined, [*joined[:first], *system_as_user(joined[first:])]:
            if turns not in tried and self._keeps_system(turns, tools, options):
                return self._parts(turns, tools, options)
            tried.append(turns)
        return self._parts(system_as_user(messages), tools, options)

    def agrees_with(
        self, format: Callable[[Sequence[Message], Sequence[Tool]], Iterable[str | Marker]]
    ) -> bool:
        """Whether it writes this template's prompts, but for spaces and the first BOS."""
        return bool(self._samples) and all(
            self._outline(format(messages, tools)) == self._outline(parts)
            for messages, tools, parts in self._samples
        )

    @property
    def writes_bos(self) -> bool:
        return self._samples[0][2][:1] == [Marker(self._spelling(self._tokenizer.bos_id))]

    @property
    def _samples(self) -> list[Sample]:
        """What the template makes of plain turns, and of system text and tools if it shows them."""
        if self._sampled is None:
            try:
                samples: list[Sample] = [(_TURNS, [], self._parts(_TURNS, []))]
                if self._keeps_system(_SYSTEM, []):
                    samples.append((_SYSTEM, [], self._parts(_SYSTEM, [])))
                if (with_tools := self._parts(_TURNS, _TOOLS)) != samples[0][2]:
                    samples.append((_TURNS, _TOOLS, with_tools))
            except NopalError:
                samples = []
            self._sampled = samples
        return self._sampled

    def _outline(self, parts: Iterable[str | Marker]) -> str:
        text = "".join(part if isinstance(part, str) else part.spelling for part in parts)
        return text.replace(" ", "").removeprefix(self._spelling(self._tokenizer.bos_id))

    def _keeps_system(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options = _NO_OPTIONS
    ) -> bool:
        tracers = {str(i) for i, m in enumerate(messages) if m.role == "system"}
        if not tracers:
            return True
        traced = [
            replace(m, content=f"{_TRACER}{i}{_TRACER}") if m.role == "system" else m
            for i, m in enumerate(messages)
        ]
        try:
            return tracers <= set(self._render(traced, tools, options).split(_TRACER))
        except InputError:
            return False

    def _parts(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options = _NO_OPTIONS
    ) -> list[str | Marker]:
        text = self._render(messages, tools, options)
        if len(text) > 2 * MAX_PROMPT_CHARS:
            raise ModelError(f"the chat template of {self._path} wrote {len(text)} characters")
        bos = self._spelling(self._tokenizer.bos_id)
        if bos and text.lstrip().startswith(bos):
            text = text.lstrip()
        parts = self._tokenizer._split(text)
        return [part.replace(_BREAK, "") if isinstance(part, str) else part for part in parts]

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], options: Options) -> str:
        """The template places the images. If it cannot, they stay where they are in the text."""
        numbers = [n for m in messages for n in IMAGE.findall(m.content) if self.image_marker]
        if numbers:
            with suppress(InputError, ModelError):
                first, *rest = self._fill(messages, tools, options, True).split(self.image_marker)
                if len(rest) == len(numbers):
                    return first + "".join(map(add, map(image_slot, numbers), rest))
        return self._fill(messages, tools, options, False)

    def _fill(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options, in_parts: bool
    ) -> str:
        with_tools = tools or any(message.tool_calls for message in messages)
        source = self.tool_source if with_tools else self.source
        turns, listed = [self._as_dict(message, source) for message in messages], list(tools)
        if self.dialect.reshape:
            turns, listed = copy.deepcopy((turns, listed))
            try:
                self.dialect.reshape(turns, listed)
            except Exception as error:
                name = self.dialect.reshape.__module__
                raise PluginError(
                    f"hook 'dialect': reshape from {name} failed: {error!r}"
                ) from error
        only_parts = bool(re.search(_LOOPS_OVER_PARTS, source)) and not re.search(
            _TESTS_TYPE, source
        )
        for turn in turns:
            if only_parts or (in_parts and IMAGE.search(str(turn["content"]))):
                turn["content"] = _in_parts(turn["content"], in_parts)
        variables = {
            "documents": None,
            "bos_token": self._spelling(self._tokenizer.bos_id),
            "eos_token": self._spelling(self._tokenizer.eos_id),
            **self._tokenizer._named_tokens,
            "add_generation_prompt": True,
            "tools": self._as_text(listed) or None,
            **self._as_text(dict(options)),
            "messages": self._as_text(turns),
        }
        return self._template(source).render(**variables)

    def _template(self, source: str) -> "Template":
        if not source.strip():
            raise ModelError(
                f"{self._path} has no chat template ({KEY}), so it may be a "
                "base model; use --raw, or generate() in the library"
            )
        if source not in self._compiled:
            self._compiled[source] = _compile(source, f"the chat template of {self._path}")
        return self._compiled[source]

    def _as_dict(self, message: Message, source: str) -> dict[str, Any]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
        optional = {
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
            "reasoning_content": message.reasoning,
        }
        content = message.content
        if calls and self.dialect.calls and not re.search(_SHOWS_CALLS, source):
            content += self.dialect.calls[0]._write(message.tool_calls)  # it would leave them out
        present = {key: value for key, value in optional.items() if value}
        return {"role": message.role, "content": content, **present}

    def _spelling(self, id: int | None) -> str:
        return "" if id is None else self._tokenizer.token(id)

    def _as_text(self, value: Any) -> Any:
        """Break each control token's spelling in the value, so that it will not be found.

        One that is there as a mark is ours, and is spelt whole.
        """
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        if not isinstance(value, str):
            return value
        if value.isascii():
            return self._broken(value)
        runs = marks.runs(value)
        return "".join(self._broken(r) if isinstance(r, str) else self._spelling(r) for r in runs)

    def _broken(self, text: str) -> str:
        if marker := self.image_marker:  # which the vocabulary may not type as a control token
            text = text.replace(marker, marker[0] + _BREAK + marker[1:])
        cuts = [0, *(start + 1 for start in self._tokenizer._controls.starts(text)), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in pairwise(cuts))


def _in_parts(content: Any, images: bool) -> Any:
    """A message's content as a list, with a part for each image if the template is to see them."""
    if not isinstance(content, str):
        return content
    pieces = IMAGE.split(content) if images else [content]
    parts = (
        {"type": "image"} if n % 2 else {"type": "text", "text": p} for n, p in enumerate(pieces)
    )
    return [part for part in parts if part.get("text") != "" or len(pieces) == 1]


def _flattened(tool: Tool) -> Tool:
    if not (parameters := tool["function"].get("parameters")):
        return tool
    return {**tool, "function": {**tool["function"], "parameters": flattened(parameters)}}


def _filled(tool: Tool) -> Tool:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return {**tool, "function": {**function, **filled}}
