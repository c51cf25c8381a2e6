"""Small templates, each with the marks of one way to write calls, and a call written that way."""

from typing import NamedTuple

from scripted import CHATML, MISTRAL_TOKENS

IM = ("<|im_start|>", "<|im_end|>")
_WORDS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
BAR = "\uff5c"
WIDE = [f"<{BAR}tool▁{word}{BAR}>" for word in _WORDS]
HARMONY = [
    f"<|{w}|>" for w in ["start", "end", "channel", "message", "constrain", "call", "return"]
]
ARGUMENTS = {"port": "12", "days": 3, "deep": True, "tags": ["a'b", "é"]}
JSON = '{"port": "12", "days": 3, "deep": true, "tags": ["a\'b", "é"]}'
TIDE = {
    "type": "object",
    "properties": {
        "port": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "deep": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["a'b", "é"]}, "maxItems": 2},
    },
    "required": ["days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": TIDE}},
    {"type": "function", "function": {"name": "now"}},
]


class Dialect(NamedTuple):
    markers: tuple[str, ...]
    shown: str  # what the template's text has
    calls: list[str]  # to tide with ARGUMENTS, and to now with none


def template(shown):
    return "{# " + shown + " #}{{ tools | tojson if tools }}" + CHATML


def _wide(name, arguments):
    return [WIDE[1], "function", WIDE[2], f"{name}\n```json\n{arguments}\n```", WIDE[3]]


QUOTE = '<|"|>'
TAGGED = {"port": "12", "days": "3", "deep": "True", "tags": '["a\'b", "é"]'}
IN_TAGS = ["<tool_call>", f'\n{{"name": "tide", "arguments": {JSON}}}\n', "</tool_call>", "\n"]
IN_TAGS += ["<tool_call>", '\n{"name": "now"}\n', "</tool_call>"]
DIALECTS = {
    "words": Dialect(
        (), "", [f'```json\n{{"name": "tide", "arguments": {JSON}}}\n```\n{{"name": "now"}}']
    ),
    "json in markers": Dialect(("<tool_call>", "</tool_call>"), "<tool_call>", IN_TAGS),
    "json in printed tags": Dialect((), "<tool_call>", IN_TAGS),
    "bare json": Dialect(
        ("<|python_tag|>",),
        'ipython "parameters"',
        [f'{{"name": "tide", "parameters": {JSON}}}; {{"name": "now", "parameters": {{}}}}'],
    ),
    "array": Dialect(
        MISTRAL_TOKENS,
        "[TOOL_CALLS]",
        ["[TOOL_CALLS]", f' [{{"name": "tide", "arguments": {JSON}}}, {{"name": "now"}}]'],
    ),
    "name first": Dialect(
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        "[TOOL_CALLS] [ARGS]",
        [
            *("[TOOL_CALLS]", "tide", "[CALL_ID]", "abcDEF123", "[ARGS]", JSON),
            *("[TOOL_CALLS]", "now", "[ARGS]", "{}"),
        ],
    ),
    "parameters in tags": Dialect(
        ("<tool_call>", "</tool_call>"),
        "<tool_call> <function= <parameter=",
        [
            *("<tool_call>", "\n<function=tide>\n"),
            *(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in TAGGED.items()),
            *("</function>\n", "</tool_call>", "\n<function=now>\n</function>"),
        ],
    ),
    "python": Dialect(
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        "<|tool_call_start|>",
        [
            "<|tool_call_start|>",
            r"""[tide(port='12', days=3, deep=True, tags=['a\'b', "\u00e9"]), now()]""",
            "<|tool_call_end|>",
        ],
    ),
    "braces": Dialect(
        ("<|tool_call>", "<tool_call|>", QUOTE),
        "<|tool_call>",
        [
            *("<|tool_call>", "call:tide{port:", QUOTE, "12", QUOTE, ",days:3,deep:true,tags:["),
            *(QUOTE, "a'b", QUOTE, ",", QUOTE, "é", QUOTE, "]}", "<tool_call|>"),
            *("<|tool_call>", "call:now{}", "<tool_call|>"),
        ],
    ),
    "fenced": Dialect(
        tuple(WIDE), WIDE[1], [WIDE[0], *_wide("tide", JSON), "\n", *_wide("now", "{}"), WIDE[4]]
    ),
}
