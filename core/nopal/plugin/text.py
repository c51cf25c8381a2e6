"""The names that the hooks `tokenizer`, `chat_template` and `dialect` use."""

from nopal.text import (
    ChatTemplate,
    Dialect,
    Literals,
    Marker,
    Message,
    PreTokenizer,
    Tags,
    ThoughtSyntax,
    Tokenizer,
    ToolSyntax,
)

__all__ = [
    "ChatTemplate",
    "Dialect",
    "Literals",
    "Marker",
    "Message",
    "PreTokenizer",
    "Tags",
    "ThoughtSyntax",
    "Tokenizer",
    "ToolSyntax",
]
