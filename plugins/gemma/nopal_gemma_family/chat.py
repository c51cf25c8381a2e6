"""Gemma's chats. Gemma 2 and 3 have no system role, thoughts or calls; Gemma 4 has all three."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Dialect, Literals, ThoughtSyntax, Tokenizer, ToolSyntax

# For files that have lost their templates, by the marker that starts a turn.
TURNS = {
    "<start_of_turn>": """\
{{ bos_token }}{% for m in messages if m.role != "system" %}
<start_of_turn>{{ "user" if m.role == "user" else "model" }}
{{ m.content | trim }}<end_of_turn>
{% endfor %}
<start_of_turn>model
{{ "" }}""",
    "<|turn>": """\
{{ bos_token }}{% if enable_thinking or tools %}
<|turn>system
{{ "<|think|>\\n" if enable_thinking }}{% for tool in tools or [] %}
<|tool>{{ tool.function | tojson }}<tool|>{% endfor %}
{{ "Call one as <|tool_call>call:NAME{KEY:VALUE}<tool_call|>" if tools }}<turn|>
{% endif %}
{% for m in messages %}
<|turn>{{ {"assistant": "model", "tool": "user"}.get(m.role, m.role) }}
{{ m.content | trim }}<turn|>
{% endfor %}
<|turn>model
{{ "" }}""",
}
THOUGHTS = ThoughtSyntax("<|channel>thought", "<channel|>", after="")
ARGUMENTS = Literals("{}", assign=":", separator=",", quote='<|"|>', sort=True)


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect:
    call = "<|tool_call>call:{name}{arguments}<tool_call|>"
    return Dialect(
        thoughts=THOUGHTS if THOUGHTS.shown_by(template, tokenizer) else None,
        calls=[ToolSyntax(tokenizer, call=call, notation=ARGUMENTS)]
        if "<|tool_call>" in template
        else [],
    )


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    known = (turns for marker, turns in TURNS.items() if tokenizer.token_id(marker) is not None)
    thoughts = None if tokenizer.token_id(THOUGHTS.close) is None else THOUGHTS
    return ChatTemplate.from_file(file, tokenizer, thoughts=thoughts, fallback=next(known, None))
