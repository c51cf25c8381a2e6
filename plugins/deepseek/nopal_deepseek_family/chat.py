"""How DeepSeek, GLM and Kimi write their calls. All put their thoughts in <think>."""

import json
import re
from typing import Any

from nopal.plugin import hookimpl
from nopal.plugin.text import Dialect, Tags, Tokenizer, ToolSyntax

Json = dict[str, Any]
WORDS = ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
FIRST, BEGIN, SEP, END, LAST = (f"<\uff5ctool▁{word}\uff5c>" for word in WORDS)


@hookimpl
def dialect(template: str, tokenizer: Tokenizer) -> Dialect | None:
    if "<arg_key>" in template:
        return _glm(template, tokenizer)
    if "<|im_middle|>" in template:
        return _kimi(tokenizer)
    return _deepseek(template, tokenizer) if BEGIN in template else None


def _deepseek(template: str, tokenizer: Tokenizer) -> Dialect:
    """V3, R1 and R1's distillations fence a call's arguments. V3.1 does not."""
    fenced = f"{BEGIN}function{SEP}{{name}}\n```json\n{{arguments}}\n```{END}", "\n"
    plain = f"{BEGIN}{{name}}{SEP}{{arguments}}{END}", ""
    as_text = re.search(r"\+\s*tool\['function'\]\['arguments'\]\s*\+", template)
    return Dialect(
        calls=[
            ToolSyntax(tokenizer, marker=marker, call=call, separator=gap, end_marker=LAST)
            for marker in (FIRST, None)
            for call, gap in ((fenced, plain) if "```json" in template else (plain, fenced))
        ],
        think_on={"thinking": True},
        think_off={"thinking": False},
        reshape=_arguments_as_text if as_text else None,
    )


def _arguments_as_text(messages: list[Json], tools: list[Json]) -> None:
    for message in messages:
        for call in message.get("tool_calls") or ():
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _glm(template: str, tokenizer: Tokenizer) -> Dialect:
    """GLM-4.5 and 4.6 put each tag on a line, and later ones do not."""
    calls = [
        ToolSyntax(
            tokenizer,
            call=f"<tool_call>{{name}}{gap}{{arguments}}</tool_call>",
            notation=Tags(f"<arg_key>{{key}}</arg_key>{gap}<arg_value>{{value}}</arg_value>{gap}"),
            separator=gap,
        )
        for gap in (("", "\n") if "</arg_key><arg_value>" in template else ("\n", ""))
    ]
    return Dialect(calls=calls, end_tokens=["<|observation|>", "<|user|>"])


def _kimi(tokenizer: Tokenizer) -> Dialect:
    call = "functions.{name}:{index}<|tool_call_argument_begin|>{arguments}"
    syntax = ToolSyntax(
        tokenizer,
        marker="<|tool_calls_section_begin|>",
        call=f"<|tool_call_begin|>{call}<|tool_call_end|>",
        end_marker="<|tool_calls_section_end|>",
    )
    return Dialect(
        calls=[syntax],
        think_on={"thinking": True},
        think_off={"thinking": False},
        reshape=_ids_with_names,
        end_tokens=["<|im_end|>"],
    )


def _ids_with_names(messages: list[Json], tools: list[Json]) -> None:
    """Kimi's template writes only a call's id, which must so hold the function's name."""
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls") or ():
            new = f"functions.{call['function']['name']}:{count}"
            ids[call.get("id")] = call["id"] = new
            count += 1
        if message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message["tool_call_id"]]
