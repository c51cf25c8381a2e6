"""The turns of Phi-3, Phi-3.5 and Phi-4-mini."""

from collections.abc import Iterator, Sequence
from functools import partial

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Marker, Message, Tokenizer

MARKERS = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>")


def turns(messages: Sequence[Message], tools: object, gap: str) -> Iterator[str | Marker]:
    for message in messages:
        if message.content or message.role != "system":
            yield from (Marker(f"<|{message.role}|>"), gap, message.content, Marker("<|end|>"), gap)
    yield from (Marker("<|assistant|>"), gap)


def _is_sentencepiece(file: ModelFile) -> bool:
    return file.get("tokenizer.ggml.model", str) == "llama"


@hookimpl
def tokenizer(file: ModelFile) -> Tokenizer | None:
    # Phi-3 was trained with no whitespace after its markers, which GGUF has no key to say.
    if not _is_sentencepiece(file):
        return None
    placeholders = (f"<|placeholder{n}|>" for n in range(1, 7))
    return Tokenizer(file, strip_after=(*MARKERS, "</s>", *placeholders))


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate | None:
    if any(tokenizer.token_id(marker) is None for marker in MARKERS[1:]):
        return None
    source = str(file.metadata.get("tokenizer.chat_template", "")).strip()
    if not source and tokenizer.token_id("<|im_start|>") is not None:
        return None  # a fine-tune in ChatML
    gap, ends = ("\n", ["<|assistant|>"]) if _is_sentencepiece(file) else ("", [])
    # The first Phi-3 models have <|system|> but were not trained with it. Their templates drop
    # system turns, so they agree with either format, and the first is taken.
    roles = (False, True) if source and _is_sentencepiece(file) else (True,)
    stock = [
        ChatTemplate(tokenizer, partial(turns, gap=gap), end_tokens=ends, system_role=role)
        for role in roles
    ]
    return ChatTemplate.from_file(file, tokenizer, stock=stock)
