"""`chat` and `generate`, as a model and a session both have them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Literal, Unpack, overload

from nopal.errors import ContextError, InputError
from nopal.runtime.generation import Generation
from nopal.runtime.plans import chat_plan, text_plan
from nopal.runtime.prompts import SYSTEM_ROLES, Message, Prompter, RecentReplies, Tool, fit_turns
from nopal.runtime.reply import Reply
from nopal.runtime.request import Request
from nopal.runtime.stream import Stream
from nopal.runtime.vision import PromptImages, Sight
from nopal.sampling.options import Options, ReplySettings
from nopal.text.style import Style

_WRITING = ("think", "template_options", "continue_final_message")


class ChatOptions(Options, total=False):
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    drop_old_turns: bool | None
    think: bool | None
    template_options: Mapping[str, Any] | None
    continue_final_message: bool | None


class GenerateOptions(Options, total=False):
    bos: bool | None
    special: bool | None


class Replier(ABC):
    def __init__(
        self, prompter: Prompter, sight: Sight, memory: RecentReplies | None = None
    ) -> None:
        self._prompter, self._sight = prompter, sight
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
        writing = {name: options.pop(name, None) for name in _WRITING}
        settings = ReplySettings.check(options, prompter.vocab, prompter.defaults)
        template, style = prompter.template, Style.check(**writing)
        writing["images"] = images = PromptImages(self._sight, prompter.tokenizer)
        place, begun = template._begun(messages, style, images)
        text = text_plan(prompter, settings, begun)
        plan, tools = chat_plan(prompter, text, given, choice, parallel)
        writing["replies"] = memory.replies if memory else None
        if drop:
            room = prompter.context - len(plan.opening)
            ids, dropped = _fitted(prompter, messages, tools, writing, room, settings.max_tokens)
        else:
            ids, dropped = prompter.chat_prompt(messages, tools, **writing), 0
        ids, spans = images.resolve(ids)
        if not ids:
            raise InputError("the chat template wrote an empty prompt for these messages")
        thoughts = template._thoughts_for(style)
        place = place or (thoughts._place(prompter.tokenizer, ids) if thoughts else "start")

        def on_end(text: str, tokens: list[int]) -> None:
            if memory and text and not style.continuing:
                memory.add(text, list(tokens))

        plan = replace(plan, thoughts=thoughts, place=place, new_message=not style.continuing)
        generation = Generation(
            prompter, ids, plan, settings, dropped=dropped, spans=spans, on_end=on_end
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
        settings = ReplySettings.check(options, prompter.vocab, prompter.defaults)
        ids = prompter.raw(prompt, "prompt", bos=bos, special=special)
        generation = Generation(prompter, ids, text_plan(prompter, settings), settings)
        generation.work.first_token_seconds = perf_counter() - started
        return generation

    def _reply(self, generation: Generation, stream: bool) -> Reply | Stream:
        request = self._request(generation)
        return Stream(request) if _flag("stream", stream, False) else request.complete()


def _fitted(
    prompter: Prompter,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    writing: Mapping[str, Any],
    room: int,
    max_tokens: int,
) -> tuple[list[int], int]:
    encode = partial(prompter.chat_prompt, tools=tools, **writing)
    try:
        return fit_turns(messages, encode, room, max_tokens)
    except ContextError:  # far too long: count it all only if the turns that must stay are not
        last = max((n for n, turn in enumerate(messages) if turn["role"] == "user"), default=0)
        kept = [t for n, t in enumerate(messages) if n >= last or t["role"] in SYSTEM_ROLES]
        prompter.chat_prompt(kept, tools, **writing)
    return fit_turns(
        messages, partial(prompter.chat_tokens, tools=tools, **writing), room, max_tokens
    )


def _flag(name: str, value: Any, default: bool) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return default if value is None else value
