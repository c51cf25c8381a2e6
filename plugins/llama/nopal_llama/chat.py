"""The chat formats of Llama 2, Llama 3.x, SmolLM2 and TinyLlama."""

import json
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial
from typing import Any

from nopal.plugin import ModelFile, hookimpl
from nopal.plugin.text import ChatTemplate, Dialect, Marker, Message, Tokenizer, ToolSyntax

# Llama 3.1 was trained on these words, missing space and all.
TOOL_REQUEST = (
    "Given the following functions, please respond with a JSON for a function call with its "
    "proper arguments that best answers the given prompt.\n\n"
    'Respond in the format {"name": function name, "parameters": dictionary of argument name and '
    "its value}.Do not use variables.\n\n"
)
_dumps = partial(json.dumps, ensure_ascii=False)


def llama2(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    asked: list[str] = []
    for message in messages:
        if message.role == "assistant":
            yield from _instruction(asked)
            yield from (f" {message.content.strip()} ", Marker("</s>"))
            asked = []
        elif message.role == "system":
            asked.append(f"<<SYS>>\n{message.content}\n<</SYS>>")
        else:
            asked.append(message.content)
    yield from _instruction(asked)


def _instruction(texts: list[str]) -> tuple[Marker, str]:
    return Marker("<s>"), "[INST] " + "\n\n".join(texts).strip() + " [/INST]"


def llama3(
    messages: Sequence[Message],
    tools: Sequence[dict[str, Any]],
    today: Callable[[], str] | None = None,
) -> Iterator[str | Marker]:
    """From 3.1 on, a system turn with a date always comes first. Tools join the first user turn."""
    yield Marker("<|begin_of_text|>")
    if today or tools:
        system = ""
        if messages[0].role == "system":
            system, messages = messages[0].content.strip(), messages[1:]
        mode = "Environment: ipython\n" if tools else ""
        dates = f"Cutting Knowledge Date: December 2023\nToday Date: {(today or _release_day)()}"
        yield from _turn("system", f"{mode}{dates}\n\n{system}")
    request = "".join(f"{_dumps(tool, indent=4)}\n\n" for tool in tools)
    request = request and TOOL_REQUEST + request
    if request and not any(message.role == "user" for message in messages):
        yield from _turn("user", request)
    for message in messages:
        if message.role == "tool":
            yield from _turn("ipython", _dumps(message.content))
        elif message.role == "user":
            yield from _turn("user", request + message.content.strip())
            request = ""
        elif message.content or not message.tool_calls:
            yield from _turn(message.role, message.content.strip())
        for call in message.tool_calls:  # the model knows only one call to a turn
            yield from _turn("assistant", _dumps({"name": call.name, "parameters": call.arguments}))
    yield from _header("assistant")


def _header(role: str) -> tuple[str | Marker, ...]:
    return Marker("<|start_header_id|>"), role, Marker("<|end_header_id|>"), "\n\n"


def _turn(role: str, text: str) -> tuple[str | Marker, ...]:
    return *_header(role), text, Marker("<|eot_id|>")


def _release_day() -> str:
    return "26 Jul 2024"


def _today() -> str:
    return date.today().strftime("%d %b %Y")


def chatml(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    for message in messages:
        yield from (Marker("<|im_start|>"), f"{message.role}\n{message.content}")
        yield from (Marker("<|im_end|>"), "\n")
    yield from (Marker("<|im_start|>"), "assistant\n")


def tinyllama(messages: Sequence[Message], tools: object) -> Iterator[str | Marker]:
    for message in messages:
        yield from (f"<|{message.role}|>\n{message.content}", Marker("</s>"), "\n")
    yield "<|assistant|>\n"


def _calls(tokenizer: Tokenizer) -> ToolSyntax:
    return ToolSyntax(tokenizer, marker="<|python_tag|>", bare=True, arguments="parameters")


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    ours = "ipython" in template and '"parameters"' in template and "<tool_call>" not in template
    return Dialect(calls=[_calls(tokenizer)]) if ours else None


@hookimpl
def chat_template(file: ModelFile, tokenizer: Tokenizer) -> ChatTemplate | None:
    def has(*markers: str) -> bool:
        return all(tokenizer.token_id(marker) is not None for marker in markers)

    source = str(file.metadata.get("tokenizer.chat_template", "")).strip()
    if not source and has("<|im_start|>", "<|im_end|>"):  # SmolLM2, or a fine-tune of any other
        return ChatTemplate(tokenizer, chatml)
    if has("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"):
        if not has("<|python_tag|>"):  # 3.0, which has no tools
            return ChatTemplate.from_file(file, tokenizer, stock=[ChatTemplate(tokenizer, llama3)])
        syntax = _calls(tokenizer)
        stock = [
            ChatTemplate(tokenizer, partial(llama3, today=today), tool_syntax=syntax)
            for today in (_release_day, _today, None)  # 3.1, 3.2, and early files of 3.1
        ]
        return ChatTemplate.from_file(file, tokenizer, stock=stock)
    if source:  # the others' stock templates are exact, so the file's own is always right
        return None
    if has("<s>", "</s>"):
        tiny = "tinyllama" in str(file.metadata.get("general.name")).lower()
        return ChatTemplate(tokenizer, tinyllama if tiny else llama2)
    return None
