"""Anthropic's Messages API. A field that is unknown is overlooked, since its clients add many."""

import re
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

import nopal
from nopal.server.choices import counting, generating
from nopal.server.echo import Echo
from nopal.server.encoding import Json
from nopal.server.failures import Failure, Overflow, unsupported
from nopal.server.fields import Content, Fields, Items, Tagged
from nopal.server.job import Work
from nopal.server.requests import Chat, image_part
from nopal.server.shape import Shape

# Claude Code starts its system text with this line. It changes, and would defeat the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
# Anthropic runs these tools itself, so the model is not told of them.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOPS = {"length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Text(Fields):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class _Base64(Fields):
    type: Literal["base64"]
    media_type: str
    data: str


class _Url(Fields):
    type: Literal["url"]
    url: str


class _Image(Fields):
    type: Literal["image"]
    source: Tagged[_Base64 | _Url]

    def part(self) -> Json:
        if isinstance(source := self.source, _Url):
            return image_part(source.url)
        return image_part(f"data:{source.media_type};base64,{source.data}")


class _PlainSource(Fields):
    type: Literal["text"]
    data: str


class _Document(Fields):
    type: Literal["document"]
    source: _PlainSource
    title: str = ""
    context: str = ""

    def part(self) -> Json:
        texts = filter(None, [self.title, self.context, self.source.data])
        return {"type": "text", "text": "\n\n".join(texts)}


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolReference(Fields):
    """What a search for tools found. A deferred tool is offered like any other."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return {"type": "text", "text": f"The tool {self.tool_name} is available."}


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content[_Text | _Image | _Document | _ToolReference] = Field(default=[])
    is_error: bool = False

    def message(self) -> Json:
        parts = [{"type": "text", "text": "Error:"}] * self.is_error
        parts += [block.part() for block in self.content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content[_Text | _Image | _Document | _Thinking | _ToolUse | _ToolResult]

    def messages(self) -> list[Json]:
        """Each result is a message of its own, ahead of the rest of its turn."""
        results, parts, thoughts, calls = [], [], [], []
        for block in self.content:
            if isinstance(block, _ToolResult):
                results.append(block.message())
            elif isinstance(block, _ToolUse):
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
            elif isinstance(block, _Thinking):
                thoughts.append(block.thinking)
            else:
                parts.append(block.part())
        if results and not (parts or calls):
            return results
        rest = {"content": parts, "reasoning_content": "".join(thoughts), "tool_calls": calls}
        return [*results, {"role": self.role, **rest}]


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False

    def function(self, place: int) -> Json:
        if self.type != "custom":
            raise unsupported(f"tools[{place}].type", f" as {self.type!r:.80}; give input_schema")
        function = {"name": self.name, "description": self.description}
        more = {"parameters": self.input_schema or {}} | ({"strict": True} if self.strict else {})
        return {"type": "function", "function": function | more}


class _Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "disabled"


class _OutputConfig(Fields):
    effort: str | None = None
    format: Json | None = None


class _Prompt(Fields):
    messages: Items[_Turn]
    system: Content[_Text] = Field(default=[])
    tools: Items[_Tool] = Field(default=[])
    tool_choice: _Choice = _Choice()
    thinking: _ThinkingConfig = _ThinkingConfig()
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None
    stop_sequences: Items[str] = Field(default=[])

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def chat(self, fields: Json) -> Chat:
        texts = [text for block in self.system if (text := _BILLING.sub("", block.text))]
        messages = [{"role": "system", "content": "\n\n".join(texts)}] if texts else list[Json]()
        messages += [message for turn in self.messages for message in turn.messages()]
        choice, last = self.tool_choice, messages[-1] if messages else {}
        named = {"type": "function", "function": {"name": choice.name}}
        same = ("model", "max_tokens", "stream", "temperature", "top_p", "top_k", "seed")
        ours = {
            **{name: fields.get(name) for name in (*same, "cache_salt", "cache_prompt")},
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant",
            "tools": [
                tool.function(place)
                for place, tool in enumerate(self.tools)
                if not tool.type.startswith(_HOSTED)
            ],
            "tool_choice": _CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "stop": self.stop_sequences,
            "think": self.thinks,
            "reasoning_effort": self.output_config.effort if self.thinks else None,
            "response_format": self.output_config.format or self.output_format,
        }
        if self.thinks and self.thinking.type != "enabled":  # left to the model, so to the server
            ours["template_options"] = {"reasoning_effort": ours.pop("reasoning_effort")}
            del ours["think"]
        return Chat.of(ours)


class _Request(_Prompt):
    max_tokens: Annotated[int, Field(ge=0)]


def error(failure: Failure) -> Json:
    status, message = failure.status, str(failure)
    if isinstance(failure, Overflow):  # coding agents look for these words, and then compact
        message = f"prompt is too long: {failure.needed} tokens > {failure.context} maximum"
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def message(fields: Json) -> Work:
    request = _Request.of(fields)
    thinks = request.thinks
    return generating(request.chat(fields), lambda job, _: _MessageShape(job.name, thinks))


def count_tokens(fields: Json) -> Work:
    return counting(_Prompt.of(fields).chat(fields), lambda count: {"input_tokens": count})


class _MessageShape(Shape):
    """A client that asked for no thinking reads the first block as text, so it gets no thought."""

    beat = 'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, model: str, thinks: bool) -> None:
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = model
        self._thinks = thinks
        self._block: Json = {}
        self._index = -1

    def opening(self, index: int, stats: nopal.Stats, echo: Echo | None) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        empty["usage"] = _usage(stats)
        return [{"type": "message_start", "message": self._head | empty}]

    def piece(self, index: int, piece: nopal.Piece) -> list[Json]:
        events = []
        if piece.reasoning and self._thinks:
            events += self._write(_thought(""), "thinking_delta", thinking=piece.reasoning)
        if piece.text:
            events += self._write(_text(""), "text_delta", text=piece.text)
        return events

    def call(self, index: int, delta: nopal.CallDelta) -> list[Json]:
        block = _tool_use(delta.id, delta.name, {})
        return self._write(block, "input_json_delta", partial_json=delta.arguments)

    def closing(self, index: int, reply: nopal.Reply) -> list[Json]:
        events = [] if self._block else self._begin(_text(""))
        last = {"type": "message_delta", "delta": _stop(reply), "usage": _usage(reply.stats)}
        return [*events, *self._end(), last, {"type": "message_stop"}]

    def response(self, replies: Sequence[nopal.Reply]) -> Json:
        (reply,) = replies
        blocks = [_thought(reply.reasoning)] if reply.reasoning and self._thinks else []
        blocks += [_text(reply.text)] if reply.text or not (blocks or reply.tool_calls) else []
        blocks += [_tool_use(call.id, call.name, call.arguments) for call in reply.tool_calls]
        return {**self._head, "content": blocks, **_stop(reply), "usage": _usage(reply.stats)}

    def failure(self, failure: Failure) -> Json:
        return error(failure)

    def _write(self, block: Json, kind: str, **delta: Any) -> list[Json]:
        events = [] if block == self._block else self._end() + self._begin(block)
        return [*events, self._event("delta", delta={"type": kind, **delta})]

    def _begin(self, block: Json) -> list[Json]:
        self._block, self._index = block, self._index + 1
        return [self._event("start", content_block=block)]

    def _end(self) -> list[Json]:
        return [self._event("stop")] if self._block else []

    def _event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **fields}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _thought(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _stop(reply: nopal.Reply) -> Json:
    reason = _STOPS.get(str(reply.finish_reason), "stop_sequence" if reply.stop else "end_turn")
    return {
        "stop_reason": reason,
        "stop_sequence": reply.stop if reason == "stop_sequence" else None,
    }


def _usage(stats: nopal.Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
