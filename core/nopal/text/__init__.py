"""Text to token ids and back: tokenizers, chat formats and tool calls."""

from nopal.text.chat import ChatTemplate
from nopal.text.dialect import Dialect
from nopal.text.messages import Message, ToolCall
from nopal.text.notations import Literals, Tags
from nopal.text.pre_tokenizers import PreTokenizer
from nopal.text.thoughts import ThoughtSyntax
from nopal.text.tokenizer import Decoder, Marker, Tokenizer
from nopal.text.tools import ToolSyntax

__all__ = [
    "ChatTemplate",
    "Decoder",
    "Dialect",
    "Literals",
    "Marker",
    "Message",
    "PreTokenizer",
    "Tags",
    "ThoughtSyntax",
    "Tokenizer",
    "ToolCall",
    "ToolSyntax",
]
