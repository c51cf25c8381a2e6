"""gpt-oss's harmony format, where each message has a channel: analysis, commentary or final.

The core reads channels and their calls wherever a template or a vocabulary has these markers.
"""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Tokenizer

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


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    fallback = None if tokenizer.token_id("<|channel|>") is None else TURNS
    return ChatTemplate.from_file(file, tokenizer, fallback=fallback)
