"""LFM2's chats: ChatML, with thoughts in <think> and calls written as Python."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Dialect, Literals, ThoughtSyntax, Tokenizer, ToolSyntax

# For a file that has lost its template.
TURNS = """\
{{ bos_token }}{% if tools %}
<|im_start|>system
List of tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
<|im_start|>assistant
{{ "" }}"""


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    start, end = "<|tool_call_start|>", "<|tool_call_end|>"
    if start not in template and "List of tools:" not in template:
        return None
    python = [
        ToolSyntax(
            tokenizer,
            marker=start + brackets[:1],
            call="{name}{arguments}",
            notation=Literals("()"),
            separator=", ",
            end_marker=brackets[1:] + end,
        )
        for brackets in ("[]", "")
    ]
    # The models write JSON if the system text asks for it.
    return Dialect(calls=[*python, ToolSyntax(tokenizer, marker=start, end_marker=end)])


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    fallback = None if tokenizer.token_id("<|im_start|>") is None else TURNS
    return ChatTemplate.from_file(file, tokenizer, thoughts=ThoughtSyntax(), fallback=fallback)
