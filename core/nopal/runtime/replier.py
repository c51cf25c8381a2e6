"""`chat` and `generate`, as a model and a session both have them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Literal, Unpack, overload

from nopal.errors import InputError
from nopal.runtime.generation import Generation
from nopal.runtime.plans import chat_plan, text_plan
from nopal.runtime.prompts import Memory, Message, Prompter, Tool, fit_turns
from nopal.runtime.reply import Reply
from nopal.runtime.request import Request
from nopal.runtime.stream import Stream
from nopal.sampling.options import Options, ReplySettings


class ChatOptions(Options, total=False):
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    drop_old_turns: bool | None


class GenerateOptions(Options, total=False):
    bos: bool | None
    special: bool | None


class Replier(ABC):
    def __init__(self, prompter: Prompter, memory: Memory | None = None) -> None:
        self._prompter = prompter
        self._memory = memory

    @abstractmethod
    def _request(self, generation: Generation) -> Request:
        """What computes the generation. Nothing runs until it is waited for."""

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
        return self._reply(self._chat(messages, options), stream)

    def _chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Generation:
        started, prompter, memory = perf_counter(), self._prompter, self._memory
        options = dict(options)
        given, choice = options.pop("tools", None), options.pop("tool_choice", None)
        parallel = _flag("parallel_tool_calls", options.pop("parallel_tool_calls", None), True)
        drop = _flag("drop_old_turns", options.pop("drop_old_turns", None), False)
        settings = ReplySettings.check(options, prompter.vocab)
        plan, template, tools = chat_plan(prompter, settings, given, choice, parallel)

        def encode(turns: Sequence[Message]) -> list[int]:
            return template.encode(turns, tools, replies=memory.replies if memory else None)

        if drop:
            room = prompter.context - len(plan.opening)
            ids, dropped = fit_turns(messages, encode, room, settings.max_tokens)
        else:
            ids, dropped = encode(messages), 0
        if not ids:
            raise InputError("the chat template wrote an empty prompt for these messages")

        def on_end(text: str, tokens: list[int]) -> None:
            if memory and text:
                memory.add(text, tokens)

        generation = Generation(
            prompter, ids, plan, settings, chat=True, dropped=dropped, on_end=on_end
        )
        generation.work.first_token_seconds = perf_counter() - started
        return generation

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
        return self._reply(self._generate(prompt, options), stream)

    def _generate(self, prompt: str | Sequence[int], options: Mapping[str, Any]) -> Generation:
        started, prompter, options = perf_counter(), self._prompter, dict(options)
        bos = options.pop("bos", None)
        special = _flag("special", options.pop("special", None), False)
        if bos is not None and not isinstance(prompt, str):
            raise InputError("bos applies to text; a list of ids is used as it is")
        settings = ReplySettings.check(options, prompter.vocab)
        ids = prompter.raw(prompt, "prompt", bos=bos, special=special)
        generation = Generation(prompter, ids, text_plan(prompter, settings), settings)
        generation.work.first_token_seconds = perf_counter() - started
        return generation

    def _reply(self, generation: Generation, stream: bool) -> Reply | Stream:
        request = self._request(generation)
        return Stream(request) if _flag("stream", stream, False) else request.complete()


def _flag(name: str, value: Any, default: bool) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return default if value is None else value
