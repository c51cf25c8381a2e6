"""`chat` and `generate`, as a model and a session both have them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Literal, Unpack, overload

from nopal.errors import InputError
from nopal.runtime.cache import Cache
from nopal.runtime.generation import Generation
from nopal.runtime.plans import Plan, chat_plan, text_plan
from nopal.runtime.prompts import Memory, Message, Prompter, Tool, fit_turns
from nopal.runtime.reply import Reply
from nopal.runtime.stream import Stream
from nopal.sampling.options import Options, Settings


class ChatOptions(Options, total=False):
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    drop_old_turns: bool | None


class GenerateOptions(Options, total=False):
    bos: bool | None
    special: bool | None


class Replier(ABC):
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter

    @abstractmethod
    def _borrow(self) -> tuple[Cache, Memory | None]:
        """The cache for one call. Without a memory, it is the call's own, to close at its end."""

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Stream: ...
    def chat(
        self, messages: Sequence[Message], *, stream: bool = False, **options: Any
    ) -> Reply | Stream:
        """Answer a conversation of OpenAI-style messages."""
        started, prompter = perf_counter(), self._prompter
        given, choice = options.pop("tools", None), options.pop("tool_choice", None)
        parallel = _flag("parallel_tool_calls", options.pop("parallel_tool_calls", None), True)
        drop = _flag("drop_old_turns", options.pop("drop_old_turns", None), False)
        settings = Settings.check(options, prompter.vocab)
        plan, template, tools = chat_plan(prompter, settings, given, choice, parallel)
        cache, memory = self._borrow()

        def encode(turns: Sequence[Message]) -> list[int]:
            return template.encode(turns, tools, replies=memory.replies if memory else None)

        if drop:
            room = prompter.context - len(plan.opening)
            ids, dropped = fit_turns(messages, encode, room, settings.max_tokens)
        else:
            ids, dropped = encode(messages), 0
        if not ids:
            raise InputError("the chat template wrote an empty prompt for these messages")
        return self._start(cache, memory, ids, plan, settings, stream, started, True, dropped)

    @overload
    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[False] = False,
        **options: Unpack[GenerateOptions],
    ) -> Reply: ...
    @overload
    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> Stream: ...
    def generate(
        self, prompt: str | Sequence[int], *, stream: bool = False, **options: Any
    ) -> Reply | Stream:
        """Continue a text or a list of token ids, with no template."""
        started, prompter = perf_counter(), self._prompter
        bos = options.pop("bos", None)
        special = _flag("special", options.pop("special", None), False)
        if bos is not None and not isinstance(prompt, str):
            raise InputError("bos applies to text; a list of ids is used as it is")
        settings = Settings.check(options, prompter.vocab)
        ids = prompter.raw(prompt, "prompt", bos=bos, special=special)
        plan = text_plan(prompter, settings)
        return self._start(*self._borrow(), ids, plan, settings, stream, started)

    def _start(
        self,
        cache: Cache,
        memory: Memory | None,
        ids: list[int],
        plan: Plan,
        settings: Settings,
        stream: bool,
        started: float,
        chat: bool = False,
        dropped: int = 0,
    ) -> Reply | Stream:
        def on_end(text: str, tokens: list[int]) -> None:
            if memory is None:
                cache.close()
            elif chat and text:
                memory.add(text, tokens)

        generation = Generation(
            self._prompter,
            cache,
            ids,
            plan,
            settings,
            chat=chat,
            dropped=dropped,
            started=started,
            on_end=on_end,
        )
        if _flag("stream", stream, False):
            return Stream(generation)
        while generation.advance() is not None:
            pass
        return generation.reply()


def _flag(name: str, value: Any, default: bool) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return default if value is None else value
