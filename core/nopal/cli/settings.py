"""The options of a reply as people type them: as flags of `nopal run`, and after /set."""

import json
from collections.abc import Mapping
from typing import Any

import click

from nopal.cli.options import together
from nopal.errors import InputError
from nopal.sampling.options import NUMBERS

_MORE_FLAGS = {"temperature": ["--temp"], "max_tokens": ["-n"], "seed": ["-s"]}
_NO_DEFAULT = {"max_tokens": "-1, no limit", "seed": "-1, random"}
_MINUS_ONE = {"max_tokens": None, "top_k": 0, "repeat_last_n": int(NUMBERS["repeat_last_n"].high)}
_OTHER_NAMES = {"temp": "temperature", "num_predict": "max_tokens"}  # llama.cpp's and Ollama's
_SWITCH = {"on": True, "true": True, "off": False, "false": False}
SETTABLE = (*NUMBERS, "stop", "think")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


number_options = together(
    *(
        click.option(
            *_MORE_FLAGS.get(name, []),
            flag(name),
            name,
            type=number.kind,
            metavar="N" if number.kind is int else "X",
            help=f"{number.help.capitalize()}.  [default: {_NO_DEFAULT.get(name, number.default)}]",
        )
        for name, number in NUMBERS.items()
    )
)


def number(name: str, value: float | None) -> float | None:
    """The library's value for a number. Other programs write -1 for no limit."""
    return _MINUS_ONE.get(name, value) if value == -1 else value


def json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def read_setting(text: str) -> tuple[str, Any]:
    """The keyword and its value for what follows /set, where Ollama's forms work too."""
    text = {"think": "think on", "nothink": "think off"}.get(text.lower(), text)
    name, _, value = text.removeprefix("parameter ").strip().partition(" ")
    name, value = name.lower().replace("-", "_"), value.strip()
    name = _OTHER_NAMES.get(name, name)
    if name not in SETTABLE:
        raise InputError(f"there is no setting {name!r}; there are {', '.join(SETTABLE)}")
    if value.lower() == "default":
        return name, None
    if name == "stop" and value:
        stop = json_or_text(value)
        return name, stop if isinstance(stop, str | list) else value
    try:
        if name == "think":
            return name, _SWITCH[value.lower()]
        return name, number(name, NUMBERS[name].kind(value))
    except (KeyError, ValueError):
        whole = name in NUMBERS and NUMBERS[name].kind is int
        kinds = {"think": "on, off", "stop": "a text"}
        kind = kinds.get(name, "a whole number" if whole else "a number")
        raise InputError(f"{name} takes {kind} or `default`, not {value!r}") from None


def settings_text(options: Mapping[str, Any]) -> str:
    values = {name: options.get(name) for name in SETTABLE}
    return "\n".join(
        f"{name:18} {'default' if value in (None, []) else json.dumps(value, ensure_ascii=False)}"
        for name, value in values.items()
    )
