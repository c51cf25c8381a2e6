"""Qwen's chats: ChatML, with thoughts in <think> and calls in <tool_call>."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, ThoughtSyntax, Tokenizer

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


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    # Files type <think> as a word, so it must be declared. R1's distillations have it too.
    thinks = tokenizer.token_id("</think>") is not None
    chatml = tokenizer.token_id("<|im_start|>") is not None
    fallback = TURNS + NO_THOUGHT * thinks if chatml else None
    thinks |= "</think>" in str(file.metadata.get("tokenizer.chat_template"))
    thoughts = ThoughtSyntax() if thinks else None
    return ChatTemplate.from_file(file, tokenizer, thoughts=thoughts, fallback=fallback)
