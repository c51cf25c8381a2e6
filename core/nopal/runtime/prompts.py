"""From what a caller passes to the ids of a prompt that fits the context."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from nopal.checks import whole
from nopal.errors import ContextError, InputError
from nopal.files import ModelFile
from nopal.hooks.manager import Hooks
from nopal.sampling.defaults import file_defaults
from nopal.sampling.grammar import Grammars
from nopal.text import ChatTemplate, Tokenizer
from nopal.text.file_format import KEY, check_template

SYSTEM_ROLES = ("system", "developer")

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


class Prompter:
    """A model's text side, which all its sessions share."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        vocab: int,
        context: int,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.defaults = defaults
        self.vocab = vocab
        self.context = context
        self.grammars = Grammars(tokenizer, template.end_tokens, vocab)

    @classmethod
    def of(
        cls, file: ModelFile, hooks: Hooks, vocab: int, context: int, chat_template: str | None
    ) -> Self:
        tokenizer = hooks.call("tokenizer", file=file)
        template = hooks.call("chat_template", file=file, tokenizer=tokenizer)
        if chat_template is not None:
            changed = copy.copy(file)
            kept = {key: value for key, value in file.metadata.items() if not key.startswith(KEY)}
            changed.metadata = MappingProxyType({**kept, KEY: check_template(chat_template)})
            template = template._replaced(changed)
        template = template._speaking(hooks.dialects(template._source, tokenizer))
        return cls(tokenizer, template, vocab, context, file_defaults(file, vocab))

    def chat_tokens(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] | None = None, **options: Any
    ) -> list[int]:
        """A chat's prompt, however long. The options are those of `ChatTemplate.encode`."""
        return self.template.encode(messages, tools, **options)

    def chat_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], **options: Any
    ) -> list[int]:
        """The same, but one that is far too long for the context is refused early."""
        template = copy.copy(self.template)
        template._limit = self.context
        return template.encode(messages, tools, **options)

    def control_tokens(self, spellings: Sequence[str]) -> set[int]:
        ids = map(self.tokenizer.token_id, spellings)
        return {id for id in ids if id is not None and self.tokenizer.is_control(id)}

    def raw(self, prompt: Any, name: str, **encoding: Any) -> list[int]:
        """Text or ids, with no template. Text gets no end token unless `eos` asks for one."""
        if isinstance(prompt, str):
            prompt = self.tokenizer._encode(
                prompt, **{"eos": False, "limit": self.context, **encoding}
            )
        return token_ids(prompt, name, self.vocab, self.context)


class RecentReplies:
    """The ids of a session's latest replies, by their text, which may tokenize differently."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.replies: Mapping[str, Sequence[int]] = {}  # replaced, never changed: threads read it

    def add(self, text: str, ids: Sequence[int]) -> None:
        replies = {text: ids, text.strip(): ids}  # many programs trim a reply
        size = len(ids)
        for old_text, old_ids in self.replies.items():
            if (size := size + len(old_ids)) > self._capacity:
                break
            replies.setdefault(old_text, old_ids)
        self.replies = replies


def token_ids(ids: Any, name: str, vocab: int, context: int) -> list[int]:
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise InputError(f"{name} cannot be a {type(ids).__name__}; token ids go in a list")
    if not ids:
        raise InputError(f"{name} is empty; at least one token is needed")
    if len(ids) > context:
        raise ContextError(len(ids), context)
    return [
        id
        if type(id) is int and 0 <= id < vocab
        else whole(f"a token id in {name}", id, 0, vocab - 1)
        for id in ids
    ]


def fit_turns(
    messages: Sequence[Message],
    encode: Callable[[Sequence[Message]], list[int]],
    context: int,
    max_tokens: int,
) -> tuple[list[int], int]:
    """Drop the oldest turns until there is room to reply. Return the ids and how many went.

    System messages and the last user turn stay. Tokens go a quarter of the context at a time, so
    that the next several turns are cut at the same place and can reuse the cache.
    """
    ids = encode(messages)
    step = max(context // 4, 1)
    excess = len(ids) + max(min(max_tokens, step), 1) - context
    cuts = [index for index, message in enumerate(messages) if message["role"] == "user"][1:]
    if excess <= 0 or not cuts:
        return ids, 0

    @cache
    def after(cut: int) -> tuple[list[int], int]:
        kept = [message for message in messages[:cut] if message["role"] in SYSTEM_ROLES]
        return encode([*kept, *messages[cut:]]), cut - len(kept)

    target = len(ids) - -(-excess // step) * step
    place = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: len(after(cut)[0]) <= target)
    return after(cuts[place])
