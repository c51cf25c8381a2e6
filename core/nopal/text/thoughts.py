"""How a model sets its thoughts apart from its answer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

from nopal.errors import PluginError
from nopal.text import marks
from nopal.text.messages import Message
from nopal.text.tokenizer import Tokenizer

# Where a prompt leaves the model: free to think, in a thought, after one, or in its answer.
Place = Literal["start", "thought", "after", "answer"]


@dataclass(frozen=True)
class ThoughtSyntax:
    """The text that opens a thought, and the text that closes it. Either may hold markers.

    `gap` is the whitespace inside both, and `after` what the model writes between a thought and
    what follows. `answer` and `answer_end` enclose an answer. With `header_end`, each part of a
    reply has a header that ends so, and `close` ends any of them. With `prefill`, a prompt that
    asks for a thought opens it, for a template that cannot always ask.
    """

    open: str = "<think>"
    close: str = "</think>"
    gap: str = "\n"
    after: str = "\n\n"
    answer: str = ""
    header_end: str = ""
    _: KW_ONLY
    answer_end: str = ""
    prefill: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.open, self.close)):
            raise PluginError("a ThoughtSyntax needs a text to open a thought and one to close it")

    def shown_by(self, template: str, tokenizer: Tokenizer) -> bool:
        """Whether the template has these markers, or they are control tokens of the vocabulary."""
        controls = all(marks.ids_in(marks.marked(tokenizer, m)) for m in (self.open, self.close))
        return controls or self.open in template or (self.close in template and not self.header_end)

    @property
    def _texts(self) -> dict[str, str]:
        return {key: value for key, value in vars(self).items() if isinstance(value, str)}

    def _marked(self, tokenizer: Tokenizer) -> Self:
        texts: dict[str, Any] = {
            key: marks.marked(tokenizer, text) for key, text in self._texts.items()
        }
        return replace(self, **texts)

    def _place(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> Place:
        marked = self._marked(tokenizer)
        known = (id for id in prompt[-48:] if id < tokenizer.vocab_size)
        ending = marks.from_ids(tokenizer, known, marks.ids_in(marked.open, marked.close))
        ending = marks.compact(ending)
        if ending.endswith(marks.compact(marked.open)):
            return "thought"
        return "after" if ending.endswith(marks.compact(marked.close)) else "start"

    def _begun(self, message: Message) -> tuple[str | None, str | None]:
        """The thought and the answer of a message to continue. What has not begun is None."""
        content = message.content.lstrip()
        if content.startswith(self.open):
            thought, closed, answer = content.removeprefix(self.open).partition(self.close)
            return (thought.strip(), answer.lstrip()) if closed else (thought.lstrip(), None)
        if message.reasoning:
            return message.reasoning, message.content or None
        return None, message.content
