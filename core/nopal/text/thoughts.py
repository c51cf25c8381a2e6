"""How a model sets its thoughts apart from its answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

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
    what follows. With `header_end`, each part of a reply has a header that ends so, and `answer`
    is the header of the answer.
    """

    open: str = "<think>"
    close: str = "</think>"
    gap: str = "\n"
    after: str = "\n\n"
    answer: str = ""
    header_end: str = ""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.open, self.close)):
            raise PluginError("a ThoughtSyntax needs a text to open a thought and one to close it")

    def _marked(self, tokenizer: Tokenizer) -> Self:
        return replace(self, **{k: marks.marked(tokenizer, v) for k, v in vars(self).items()})

    def _place(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> Place:
        tail = prompt[-48:]
        known = (id for id in tail if id < tokenizer.vocab_size)
        ending = marks.from_ids(tokenizer, known, marks.ids_in(self.open, self.close))
        ending = marks.compact(ending)
        if ending.endswith(marks.compact(self.open)):
            return "thought"
        return "after" if ending.endswith(marks.compact(self.close)) else "start"

    def _begun(self, message: Message) -> tuple[str | None, str | None]:
        """The thought and the answer of a message to continue. What has not begun is None."""
        content = message.content.lstrip()
        if content.startswith(self.open):
            thought, closed, answer = content.removeprefix(self.open).partition(self.close)
            return (thought.strip(), answer.lstrip()) if closed else (thought.lstrip(), None)
        if message.reasoning:
            return message.reasoning, message.content or None
        return None, message.content


CHANNELS = ThoughtSyntax(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="",
    after="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    header_end="<|message|>",
)
# Each with the markers that tell it from the others.
_KNOWN = {
    ("<|channel|>", "<|message|>"): CHANNELS,
    ("<|channel>", "<channel|>"): ThoughtSyntax("<|channel>thought", "<channel|>", after=""),
    ("<think>", "</think>"): ThoughtSyntax(),
    ("[THINK]", "[/THINK]"): ThoughtSyntax("[THINK]", "[/THINK]", gap="", after=""),
}


def detect_thoughts(tokenizer: Tokenizer, source: str) -> tuple[ThoughtSyntax, bool]:
    """The syntax that a template or the vocabulary shows, and whether its markers are control
    tokens, which would be lost if the thought were left in the text."""

    def controls(markers: Sequence[str]) -> bool:
        ids = map(tokenizer.token_id, markers)
        return all(id is not None and tokenizer.is_control(id) for id in ids)

    shown = [markers for markers in _KNOWN if any(marker in source for marker in markers)]
    for markers in (*shown, *filter(controls, _KNOWN)):
        return _KNOWN[markers], controls(markers)
    return ThoughtSyntax(), False
