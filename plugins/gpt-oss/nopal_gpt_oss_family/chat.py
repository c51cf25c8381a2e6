"""gpt-oss's harmony format, where each message has a channel: analysis, commentary or final."""

import json
from typing import Any

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Dialect, ThoughtSyntax, Tokenizer, ToolSyntax

# For a file that has lost its template.
TURNS = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort or "medium" }}

# Valid channels: analysis, commentary, final.<|end|>{% if tools %}
<|start|>developer<|message|>Call these as functions.NAME, on the commentary channel:
{{ tools | map(attribute="function") | list | tojson }}<|end|>{% endif %}
{% set last = namespace(name="") %}
{% for m in messages %}
{% if m.tool_calls %}
{% set last.name = m.tool_calls[0].function.name %}
<|start|>assistant<|channel|>commentary to=functions.{{ last.name }} <|constrain|>json<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<|call|>{% elif m.role == "tool" %}
<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>
{{- m.content }}<|end|>{% elif m.role == "assistant" %}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% else %}
<|start|>{{ "user" if m.role == "user" else "developer" }}<|message|>{{ m.content }}<|end|>
{%- endif %}
{% endfor %}
<|start|>assistant"""
THOUGHTS = ThoughtSyntax(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="",
    after="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    header_end="<|message|>",
)
# The recipient may come after the channel or before it.
CALLS = (
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
    "<|channel|>commentary to=functions.{name}{any}<|message|>{arguments}",
    "<|channel|>analysis to=functions.{name}{any}<|message|>{arguments}",
    "to=functions.{name}{any}<|message|>{arguments}",
)


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    if not ("<|channel|>" in template or THOUGHTS.shown_by(template, tokenizer)):
        return None
    calls = CALLS if "functions." in template else ()
    return Dialect(
        thoughts=THOUGHTS,
        calls=[ToolSyntax(tokenizer, call=call, separator=None) for call in calls],
        think_off={"reasoning_effort": "low"},  # it always thinks, but can be brief
        reshape=reshape,
    )


def reshape(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    asked = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=-1)
    for place, message in enumerate(messages):
        thought, calling = message.get("reasoning_content"), "tool_calls" in message
        if calling and place > asked:  # while the turn is open, prose has no other place
            thought = "\n\n".join(filter(None, (thought, message["content"])))
            message["content"] = ""
        if thought and not (calling and message["content"]):  # the template refuses all three
            message["thinking"] = thought
    for tool in tools:  # it adds these defaults to a string as they are
        listed = (tool["function"].get("parameters") or {}).get("properties")
        for each in listed.values() if isinstance(listed, dict) else ():
            chosen = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
            if chosen and not isinstance(each.get("default", ""), str):
                each["default"] = json.dumps(each["default"])


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    fallback = None if tokenizer.token_id("<|channel|>") is None else TURNS
    return ChatTemplate.from_file(file, tokenizer, fallback=fallback)
