"""Qwen's chats: ChatML, with thoughts in <think> and calls in <tool_call>."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Dialect, Tags, ThoughtSyntax, Tokenizer, ToolSyntax

# For a file that has lost its template.
TURNS = """\
{% if tools %}
<|im_start|>system
Functions that you may call:
<tools>
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
</tools>
Write each call as <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == "tool" %}
<|im_start|>user
<tool_response>
{{ m.content }}
</tool_response><|im_end|>
{% else %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endif %}
{% endfor %}
<|im_start|>assistant
{{ "" }}"""
NO_THOUGHT = r'{{ "<think>\n\n</think>\n\n" if enable_thinking is false }}'
FUNCTION = "<function={name}>\n{arguments}</function>"
PARAMETERS = Tags("<parameter={key}>\n{value}\n</parameter>\n")


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    start, end = "<tool_call>", "</tool_call>"
    as_json = ToolSyntax(tokenizer, marker=start, end_marker=end)
    if "<function=" in template and "<parameter=" in template:
        call = f"{start}\n{FUNCTION}\n{end}"
        tagged = ToolSyntax(tokenizer, call=call, notation=PARAMETERS, separator="\n")
        unmarked = ToolSyntax(tokenizer, call=FUNCTION, notation=PARAMETERS, end_marker=end)
        return Dialect(calls=[tagged, as_json, unmarked])  # models often leave out the first tag
    if start in template and "<arg_key>" not in template:
        return Dialect(calls=[as_json])
    return _distilled(template, tokenizer)


def _distilled(template: str, tokenizer: Tokenizer) -> Dialect | None:
    """DeepSeek-R1's distillations into Qwen and Llama have its calls."""
    words = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
    first, begin, sep, end, last = (f"<\uff5ctool▁{word}\uff5c>" for word in words)
    if begin not in template:
        return None
    calls = [
        f"{begin}function{sep}{{name}}\n```json\n{{arguments}}\n```{end}",
        f"{begin}{{name}}{sep}{{arguments}}{end}",
    ]
    return Dialect(
        calls=[
            ToolSyntax(tokenizer, marker=marker, call=call, separator=gap, end_marker=last)
            for marker in (first, None)
            for call, gap in zip(calls, ("\n", ""), strict=True)
        ]
    )


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    # Files type <think> as a word, so it must be declared.
    thinks = tokenizer.token_id("</think>") is not None
    chatml = tokenizer.token_id("<|im_start|>") is not None
    fallback = TURNS + NO_THOUGHT * thinks if chatml else None
    thoughts = ThoughtSyntax() if thinks else None
    return ChatTemplate.from_file(file, tokenizer, thoughts=thoughts, fallback=fallback)
