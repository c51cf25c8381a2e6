"""The names that the hooks `tokenizer` and `chat_template` use."""

from nopal.text import (
    ChatTemplate,
    Marker,
    Message,
    PreTokenizer,
    ThoughtSyntax,
    Tokenizer,
    ToolSyntax,
)

__all__ = [
    "ChatTemplate",
    "Marker",
    "Message",
    "PreTokenizer",
    "ThoughtSyntax",
    "Tokenizer",
    "ToolSyntax",
]
