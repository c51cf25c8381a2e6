"""The Jinja template in a model's file, as a chat format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from nopal.errors import InputError, ModelError, NopalError
from nopal.files import ModelFile
from nopal.text.messages import Message, Tool
from nopal.text.tokenizer import MAX_PROMPT_CHARS, Marker, Tokenizer

if TYPE_CHECKING:
    from nopal.text.jinja.sandbox import Template

# Lone surrogates are refused in all input, so they are free for use as marks.
_BREAK = "\ud800"  # inside a control token's spelling, keeps it text
_TRACER = "\ud802"

_TURNS = [Message("user", "One"), Message("assistant", "Two"), Message("user", "Three")]
_SYSTEM = [Message("system", "Zero"), _TURNS[0]]
_FUNCTION = {"name": "f", "description": "Four", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class FileFormat:
    def __init__(self, file: ModelFile, tokenizer: Tokenizer) -> None:
        self._path = file.path
        self._source = file.metadata.get("tokenizer.chat_template", "")
        self._tokenizer = tokenizer
        self.missing = isinstance(self._source, str) and not self._source.strip()

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[str | Marker]:
        if not self._keeps_system(messages, tools):
            messages = _system_as_user(messages)
        return self._parts(messages, tools)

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

    @cached_property
    def _samples(self) -> list[tuple[list[Message], list[Tool], list[str | Marker]]]:
        """What the template makes of plain turns, and of system text and tools if it shows them."""
        try:
            samples: list[Any] = [(_TURNS, [], self._parts(_TURNS, []))]
            if self._keeps_system(_SYSTEM, []):
                samples.append((_SYSTEM, [], self._parts(_SYSTEM, [])))
            if (with_tools := self._parts(_TURNS, _TOOLS)) != samples[0][2]:
                samples.append((_TURNS, _TOOLS, with_tools))
        except NopalError:
            return []
        return samples

    def _outline(self, parts: Iterable[str | Marker]) -> str:
        text = "".join(part if isinstance(part, str) else part.spelling for part in parts)
        return text.replace(" ", "").removeprefix(self._spelling(self._tokenizer.bos_id))

    def _keeps_system(self, messages: Sequence[Message], tools: Sequence[Tool]) -> bool:
        tracers = {str(i) for i, m in enumerate(messages) if m.role == "system"}
        if not tracers:
            return True
        traced = [
            replace(m, content=f"{_TRACER}{i}{_TRACER}") if m.role == "system" else m
            for i, m in enumerate(messages)
        ]
        try:
            return tracers <= set(self._render(traced, tools).split(_TRACER))
        except InputError:
            return False

    def _parts(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[str | Marker]:
        text = self._render(messages, tools)
        if len(text) > 2 * MAX_PROMPT_CHARS:
            raise ModelError(f"the chat template of {self._path} wrote {len(text)} characters")
        bos = self._spelling(self._tokenizer.bos_id)
        if bos and text.lstrip().startswith(bos):
            text = text.lstrip()
        parts = self._tokenizer._split(text)
        return [part.replace(_BREAK, "") if isinstance(part, str) else part for part in parts]

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        return self._template.render(
            messages=[self._as_text(_as_dict(message)) for message in messages],
            tools=self._as_text(list(tools)) or None,
            documents=None,
            add_generation_prompt=True,
            bos_token=self._spelling(self._tokenizer.bos_id),
            eos_token=self._spelling(self._tokenizer.eos_id),
        )

    @cached_property
    def _template(self) -> "Template":
        if self.missing or not isinstance(self._source, str):
            raise ModelError(
                f"{self._path} has no chat template (tokenizer.chat_template), so it may be a "
                "base model; use --raw, or generate() in the library"
            )
        from nopal.text.jinja.sandbox import Template

        return Template(self._source, f"the chat template of {self._path}")

    def _spelling(self, id: int | None) -> str:
        return "" if id is None else self._tokenizer.token(id)

    def _as_text(self, value: Any) -> Any:
        """Break each control token's spelling in the value, so that it will not be found."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        if not isinstance(value, str):
            return value
        cuts = [0, *(start + 1 for start in self._tokenizer._controls.starts(value)), len(value)]
        return _BREAK.join(value[start:stop] for start, stop in pairwise(cuts))


def _as_dict(message: Message) -> dict[str, Any]:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    optional = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}


def _system_as_user(messages: Sequence[Message]) -> list[Message]:
    """Put system text at the start of the next user turn, or else at the end of the last one."""
    turns: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message.role == "system":
            waiting += filter(None, [message.content])
        elif message.role == "user":
            turns.append(replace(message, content="\n\n".join([*waiting, message.content])))
            waiting = []
        else:
            turns.append(message)
    if waiting or not turns:
        last = [turns.pop().content] if turns and turns[-1].role == "user" else []
        turns.append(Message("user", "\n\n".join([*last, *waiting])))
    return turns
