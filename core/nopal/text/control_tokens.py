"""The spellings by which markers are known, since files often give them the wrong type."""

import re
from collections.abc import Container

_BRACKETED = "INST|ARGS|CALL_ID|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT"
_NAMED = rf"<(?:start|end)_of_turn>|\[/?(?:{_BRACKETED})\]"
# The shape of a marker among added tokens.
ADDED_MARKER = re.compile(rf"<[|｜]\S+>|<\S+[|｜]>|</?s>|{_NAMED}")
# Among ordinary words, which include operators such as <|> and HTML's <s>.
WORD_MARKER = re.compile(rf"<[|｜]\w[\w▁]+[|｜]?>|<\w\w+\|>|{_NAMED}")

# A header names one end token, but most models have several.
_ENDINGS = (
    *("</s>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|im_end|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>"),
)
# In the harmony format these end a reply, and <|end|> only one of its several messages.
_HARMONY_ENDINGS = ("<|return|>", "<|call|>")
_OPENINGS = (
    *("<s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|turn>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"),
)


def endings(spellings: Container[str]) -> tuple[str, ...]:
    """What ends a reply in a vocabulary with these spellings, if it is a control token there."""
    is_harmony = all(spelling in spellings for spelling in _HARMONY_ENDINGS)
    return (*_ENDINGS, *(_HARMONY_ENDINGS if is_harmony else ["<|end|>"]))


def marks_turns(spelling: str) -> bool:
    """Whether a common chat format opens or ends its turns with this token."""
    return spelling in (*_OPENINGS, *_ENDINGS, "<|end|>") or bool(re.fullmatch(_NAMED, spelling))
