"""/v1/responses, without stored state: each request brings its whole conversation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

import nopal
from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported
from nopal.server.requests import Conversing, Strict


class _Text(Strict):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class Responding(Conversing):
    input: Any
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    text: _Text = _Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    n: Literal[1] = 1
    store: bool = False  # the response says that it was not stored
    include: list[Literal["reasoning.encrypted_content"]] = Field(default=[], max_length=8)
    top_logprobs: Literal[0] = 0
    metadata: Json = Field(default={})

    @classmethod
    def of(cls, fields: Any) -> Self:
        for name in ("previous_response_id", "conversation", "prompt"):
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise unsupported(name, ": nothing is stored, so send the conversation as input")
        body = super().of(fields)
        if isinstance(labels := fields.get("metadata"), dict):  # which the response repeats
            body.metadata = labels
        return body

    def options(self, model: nopal.Model) -> Json:
        options = super().options(model)
        if self.max_output_tokens is not None:
            options["max_tokens"] = self.max_output_tokens
        if self.text.format is not None:
            options["response_format"] = self.text.format
        if isinstance(choice := options.get("tool_choice"), dict):
            options["tool_choice"] = _nested("tool_choice", choice)
        tools = [_nested(*each) for each in _objects("tools", options.get("tools", []))]
        return options | {"tools": tools, "drop_old_turns": self.truncation == "auto"}

    def repeated(self) -> Json:
        """The fields that a response gives back."""
        defaults: Json = {"temperature": None, "top_p": None, "tools": [], "tool_choice": "auto"}
        defaults["parallel_tool_calls"] = True
        return {
            **{name: self._passed.get(name, default) for name, default in defaults.items()},
            "metadata": self.metadata,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "text": {"format": self.text.format or {"type": "text"}},
            "truncation": self.truncation,
        }

    def messages(self) -> list[Json]:
        """A turn of the assistant's is a run of items here: its thought, its text, its calls."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        thought: Json = {}
        for place, item in _objects("input", self.input):
            kind = item.get("type") or "message"
            if kind == "reasoning":
                parts = _parts(f"{place}.content", item.get("content") or [])
                thought = {"reasoning_content": "".join(part["text"] for part in parts)}
                continue
            if kind == "message":
                content = _content(f"{place}.content", item.get("content"))
                messages.append({"role": item.get("role"), "content": content})
            elif kind == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                content = _content(f"{place}.output", item.get("output"))
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
                )
            else:
                raise unsupported(f"{place}.type", f" as {kind!r:.80}")
            if messages[-1]["role"] == "assistant":
                messages[-1] |= thought
            thought = {}
        return messages


def _objects(name: str, value: Any) -> list[tuple[str, Json]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Failure(400, f"{name} must be a list of objects", param=name)
    return [(f"{name}[{index}]", item) for index, item in enumerate(value)]


def _nested(place: str, flat: Json) -> Json:
    """A tool, or the choice of one, as chat completions write it."""
    if flat.get("type") != "function":
        raise unsupported(f"{place}.type", f" as {flat.get('type')!r:.80}; only functions are")
    function = {key: value for key, value in flat.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _content(place: str, content: Any) -> str | list[Json]:
    return content if isinstance(content, str) else _parts(place, content)


def _parts(name: str, parts: Any) -> list[Json]:
    for place, part in _objects(name, parts):
        if part.get("type") not in ("input_text", "output_text", "reasoning_text", "text"):
            raise unsupported(f"{place}.type", f" as {part.get('type')!r:.80}; only text is")
        if not isinstance(part.get("text"), str):
            raise Failure(400, f"{place}.text must be a string", param=f"{place}.text")
    return [{"type": "text", "text": part["text"]} for part in parts]
