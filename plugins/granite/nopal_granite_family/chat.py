"""Granite's chats. Granite 3 has calls and thoughts of its own; Granite 4 has Hermes's calls."""

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Dialect, ThoughtSyntax, Tokenizer, ToolSyntax

# For a file that has lost its template.
TURNS = """\
{% if tools %}
<|start_of_role|>system<|end_of_role|>To use tools, write <|tool_call|> and a JSON list of calls.\
<|end_of_text|>
<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson(indent=4) }}<|end_of_text|>
{% endif %}
{% for m in messages %}
<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>
{% endfor %}
<|start_of_role|>assistant<|end_of_role|>"""
# The templates ask for a thought only if there is no system message and there are no tools.
THOUGHTS = (
    ThoughtSyntax(gap="", after="", answer="<response>", answer_end="</response>", prefill=True),
    ThoughtSyntax("Here is my thought process:", "Here is my response:", prefill=True),  # 3.2
)


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    if "<|start_of_role|>" not in template or "<|tool_call|>" not in template:
        return None
    return Dialect(
        thoughts=next((each for each in THOUGHTS if (each.answer or each.open) in template), None),
        calls=[ToolSyntax(tokenizer, marker="<|tool_call|>", array=True)],
        think_on={"thinking": True},
    )


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate:
    fallback = None if tokenizer.token_id("<|start_of_role|>") is None else TURNS
    return ChatTemplate.from_file(file, tokenizer, fallback=fallback)
