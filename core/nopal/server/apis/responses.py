"""OpenAI's /v1/responses, without stored state: each request brings its whole conversation."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from nopal.server.apis.items import Origin, ResponseShape
from nopal.server.choices import generating
from nopal.server.encoding import Json
from nopal.server.failures import unsupported
from nopal.server.fields import Content, Fields, Items, Tagged, present
from nopal.server.job import Work
from nopal.server.requests import Chat, image_part

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _TextPart(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class _ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return image_part(self.image_url)


class _Message(Fields):
    type: Literal["message"]
    role: str
    content: Content[_TextPart | _ImagePart]


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: Items[_TextPart] = Field(default=[])


class _Call(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    def call(self) -> Json:
        custom = self.type == "custom_tool_call"
        arguments = json.dumps({"input": self.input}) if custom else self.arguments
        function = {"name": _qualified(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class _Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content[_TextPart | _ImagePart]


class _Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json = Field(default={})  # a custom tool's
    namespace: str = ""  # in a choice of tools
    tools: "Items[_Tool]" = Field(default=[])  # a namespace's, or those that a choice allows
    mode: str = "auto"

    def function(self, name: str) -> Json:
        """A custom tool takes free text, so it becomes a function of one string."""
        function = self.model_dump(include={"description", "parameters", "strict"})
        if self.type == "custom":
            grammar = self.format.get("definition")
            notes = [self.description, grammar and f"The input must fit this grammar:\n{grammar}"]
            function = {"description": "\n\n".join(filter(None, notes)), "parameters": _INPUT}
        return {"type": "function", "function": {"name": name, **present(function)}}

    def choice(self) -> Json:
        if self.type == "allowed_tools":
            tools = [tool.choice() for tool in self.tools if tool.type in ("function", "custom")]
            return {"type": self.type, self.type: {"mode": self.mode, "tools": tools}}
        if self.type not in ("function", "custom"):
            raise unsupported(
                "tool_choice.type", f" as {self.type!r:.80}, since it is not run here"
            )
        return {"type": "function", "function": {"name": _qualified(self.namespace, self.name)}}


class _Text(Fields):
    model_config = ConfigDict(extra="forbid")

    format: Json | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"  # a hint that no template takes


def _typed(items: Any) -> Any:
    """A text stands for a user's message, and a message need not give its type."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | present(i) if isinstance(i, dict) else i for i in items]


class _Request(Fields):
    model_config = ConfigDict(extra="allow")  # the rest are those of a chat completion

    input: Annotated[
        Items[Tagged[_Message | _Reasoning | _Call | _Output]], BeforeValidator(_typed)
    ]
    instructions: str | None = None
    tools: Items[_Tool] = Field(default=[])
    tool_choice: _Tool | str = "auto"
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    max_tool_calls: int | None = None  # it counts only hosted tools
    text: _Text = _Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Items[str] = Field(default=[])
    metadata: Json = Field(default={})
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0

    def messages(self) -> list[Json]:
        """A turn of the assistant's is a run of items here: its thought, its text, its calls."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def turn() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            return messages[-1]

        thought = ""
        for item in self.input:
            if isinstance(item, _Reasoning):
                thought += "".join(part.text for part in item.content)
                continue
            if isinstance(item, _Call):
                turn().setdefault("tool_calls", []).append(item.call())
            elif isinstance(item, _Output):
                content = [each.part() for each in item.output]
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif item.role == "assistant":
                turn()["content"] += [each.part() for each in item.content]
            else:
                messages.append({"role": item.role, "content": [p.part() for p in item.content]})
            if thought and messages[-1]["role"] == "assistant":
                turn()["reasoning_content"] = turn().get("reasoning_content", "") + thought
            thought = ""
        return messages


def response(fields: Json) -> Work:
    for name in ("previous_response_id", "conversation", "prompt", "messages"):
        if fields.get(name) is not None:
            raise unsupported(name, ": nothing is stored, so send the conversation as input")
    request = _Request.of(fields)
    if "message.output_text.logprobs" in request.include:
        raise unsupported("include", " with logprobs, which chat completions have")
    functions, origins, offered = [], {}, []
    for tool, given in zip(request.tools, fields.get("tools") or (), strict=True):
        namespace = tool.name if tool.type == "namespace" else ""
        members = tool.tools if namespace else [tool]
        # Any other kind, such as web_search, is one that OpenAI runs. The model is not told of it.
        if members := [each for each in members if each.type in ("function", "custom")]:
            offered.append(given)
        for each in members:
            functions.append(each.function(name := _qualified(namespace, each.name)))
            origins[name] = Origin(each.name, namespace, each.type == "custom")
    choice = request.tool_choice
    ours = {
        "messages": request.messages(),
        "tools": functions,
        "tool_choice": choice if isinstance(choice, str) else choice.choice(),
        "max_tokens": request.max_output_tokens,
        "response_format": request.text.format,
        "drop_old_turns": request.truncation == "auto",
    }
    body = Chat.of((request.model_extra or {}) | present(ours))
    defaults = {"temperature": None, "top_p": None, "tool_choice": "auto"}
    repeated = {
        **{name: present(fields).get(name, default) for name, default in defaults.items()},
        **request.model_dump(include={"instructions", "max_output_tokens", "truncation"}),
        "parallel_tool_calls": fields.get("parallel_tool_calls") is not False,
        "metadata": request.metadata,
        "tools": offered,
        "text": {"format": request.text.format or {"type": "text"}},
    }
    return generating(body, lambda job, _: ResponseShape(job.name, repeated, origins))


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
