"""LFM2's chats: ChatML, with thoughts in <think> and calls written as Python."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, ThoughtSyntax, Tokenizer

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
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    fallback = None if tokenizer.token_id("<|im_start|>") is None else TURNS
    return ChatTemplate.from_file(file, tokenizer, thoughts=ThoughtSyntax(), fallback=fallback)
