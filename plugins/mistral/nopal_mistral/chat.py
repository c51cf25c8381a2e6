"""The [INST] formats, id for id as the mistral-common package writes them."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import (
    ChatTemplate,
    Dialect,
    Marker,
    Message,
    ThoughtSyntax,
    Tokenizer,
    ToolSyntax,
)

TOOL_MARKERS = (
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)
THOUGHTS = ThoughtSyntax("[THINK]", "[/THINK]", gap="", after="")
# For a file of Small 3.2 or Ministral 3 that has lost its template. Calls are NAME[ARGS]JSON.
LATER = """\
<s>{# [TOOL_CALLS] [ARGS] #}{% for m in messages if m.role == "system" %}
[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]{% endfor %}{% if tools %}
[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for m in messages %}{% if m.role == "user" %}
[INST]{{ m.content }}[/INST]{% elif m.role == "tool" %}
[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% elif m.role == "assistant" %}
{{ m.content }}</s>{% endif %}{% endfor %}"""
_dumps = partial(json.dumps, ensure_ascii=False)


def v1(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    """7B v0.1 and v0.2: [INST] is plain text, and system text joins the first user turn."""
    system, turns = _merged(messages)
    yield Marker("<s>")
    for turn in turns:
        if turn.role == "user":
            yield f" [INST] {system}{turn.content} [/INST]"
            system = ""
        else:
            yield from (turn.content and f" {turn.content}", Marker("</s>"))


def v3(
    messages: Sequence[Message], tools: Sequence[dict[str, Any]], space: str
) -> Iterator[str | Marker]:
    """7B v0.3, and Nemo with no `space`: tools and system text join the last user turn."""

    def spaced(text: str) -> str:
        return text and space + text

    system, turns = _merged(messages)
    last = max(index for index, turn in enumerate(turns) if turn.role == "user")
    yield Marker("<s>")
    for index, turn in enumerate(turns):
        if index == last and tools:
            listing = _dumps([_tool(tool["function"]) for tool in tools])
            yield from (Marker("[AVAILABLE_TOOLS]"), spaced(listing), Marker("[/AVAILABLE_TOOLS]"))
        if turn.role == "user":
            text = system + turn.content if index == last else turn.content
            yield from (Marker("[INST]"), spaced(text), Marker("[/INST]"))
        elif turn.role == "tool":
            result = _dumps({"content": _result(turn.content), "call_id": turn.tool_call_id})
            yield from (Marker("[TOOL_RESULTS]"), spaced(result), Marker("[/TOOL_RESULTS]"))
        else:
            yield spaced(turn.content.rstrip(" "))
            calls = [
                {"name": c.name, "arguments": c.arguments, "id": c.id} for c in turn.tool_calls
            ]
            if calls:
                yield from (Marker("[TOOL_CALLS]"), spaced(_dumps(calls)))
            yield Marker("</s>")


def _merged(messages: Sequence[Message]) -> tuple[str, list[Message]]:
    """The system text, and the turns: a user's first, with each speaker's runs joined."""
    system = "".join(f"{m.content}\n\n" for m in messages if m.role == "system" and m.content)
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool":
            turns += run
        elif role != "system":
            text = "\n\n".join(message.content for message in run if message.content)
            turns.append(Message(role, text, tuple(c for m in run for c in m.tool_calls)))
    return system, turns if turns and turns[0].role == "user" else [Message("user", ""), *turns]


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    described = {
        "name": function["name"],
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }
    return {"type": "function", "function": described}


def _result(content: str) -> Any:
    """A result that is JSON goes in as JSON, and any other as a string."""
    try:
        value = json.loads(content or "{}")
        _dumps(value).encode()  # an escape may have spelt a lone surrogate
    except (ValueError, RecursionError):
        return content
    return value


def _listed_calls(tokenizer: Tokenizer) -> ToolSyntax:
    return ToolSyntax(tokenizer, marker="[TOOL_CALLS]", array=True, id_length=9)


def _thoughts_as_blocks(messages: list[dict[str, Any]], tools: object) -> None:
    for message in messages:
        if thought := message.get("reasoning_content"):
            text = {"type": "text", "text": message["content"]}
            message["content"] = [{"type": "thinking", "thinking": thought}, text]


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect:
    calls = []
    if "[TOOL_CALLS]" in template:
        named = ("[ARGS]", "[CALL_ID]{any}[ARGS]") if "[ARGS]" in template else ()
        patterns = (f"[TOOL_CALLS]{{name}}{each}{{arguments}}" for each in named)
        calls = [ToolSyntax(tokenizer, call=call, id_length=9) for call in patterns]
        calls.append(_listed_calls(tokenizer))
    blocks = "[THINK]" in template and "== 'thinking'" in template.replace('"', "'")
    return Dialect(
        thoughts=THOUGHTS if THOUGHTS.shown_by(template, tokenizer) else None,
        calls=calls,
        reshape=_thoughts_as_blocks if blocks else None,
    )


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate | None:
    def has(*markers: str) -> bool:
        return all(tokenizer.token_id(marker) is not None for marker in markers)

    source = str(file.metadata.get("tokenizer.chat_template", "")).strip()
    if not has("<s>", "</s>") or (not source and has("<|im_start|>", "<|im_end|>")):
        return None  # only a fine-tune has ChatML's markers
    if not has("[INST]", "[/INST]"):
        return ChatTemplate.from_file(file, tokenizer, stock=[ChatTemplate(tokenizer, v1)])
    if has("[SYSTEM_PROMPT]", "[ARGS]", *TOOL_MARKERS):
        return ChatTemplate.from_file(file, tokenizer, fallback=LATER)
    syntax = _listed_calls(tokenizer) if has(*TOOL_MARKERS) else None
    space = " " if file.get("tokenizer.ggml.model", str) == "llama" else ""
    stock = ChatTemplate(tokenizer, partial(v3, space=space), tool_syntax=syntax)
    return ChatTemplate.from_file(file, tokenizer, stock=[stock])
