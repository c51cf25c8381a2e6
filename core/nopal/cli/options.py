"""The options that say how to open a model, shared by the commands that do."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import nopal
from nopal.cli.progress import progress_bars

if TYPE_CHECKING:
    from nopal import Model

F = TypeVar("F", bound=Callable[..., Any])

KV_TYPES = click.Choice(["f16", "q8_0"], case_sensitive=False)
_PARSERS: dict[str, Callable[[str], object]] = {
    "bool": {"true": True, "false": False}.__getitem__,
    "int": int,
    "float": float,
    "str": str,
}


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, in the order that --help shows."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _overrides(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, object]:
    overrides = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        overrides[key] = _value(text)
    return overrides


def _value(text: str) -> object:
    kind, colon, rest = text.partition(":")
    typed = colon and kind in _PARSERS
    for parse in [_PARSERS[kind]] if typed else _PARSERS.values():
        with suppress(KeyError, ValueError):
            return parse(rest if typed else text)
    raise click.BadParameter(f"{rest!r} is not of the type {kind}")


_FILE_OPTIONS = (
    click.option("--arch", metavar="NAME", help="Use this plugin, whichever claims the file."),
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="NAME",
        help="Turn on an extension. May be repeated.",
    ),
    click.option(
        "--override-kv",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_overrides,
        help="Replace a metadata value, which may start with int:, float:, bool: or str:. "
        "May be repeated.",
    ),
)
_CACHE_OPTIONS = (
    click.option(
        "-c",
        "--context",
        type=int,
        metavar="N",
        help="The most tokens to hold.  [default: as trained]",
    ),
    click.option(
        "--kv-type", type=KV_TYPES, default="f16", show_default=True, help="The KV cache's type."
    ),
)


def file_options(command: F) -> F:
    """Adds `arch`, `plugins` and `overrides`: the keywords of `nopal.load_tokenizer`."""
    return together(*_FILE_OPTIONS)(command)


def cache_options(command: F) -> F:
    """Adds `context` and `kv_type`."""
    return together(*_CACHE_OPTIONS)(command)


def model_options(command: F) -> F:
    """Adds the keywords of `nopal.load`, to be passed on to `open_model`."""
    return together(
        click.option(
            "-t", "--threads", type=int, metavar="N", help="[default: the cores that are available]"
        ),
        cache_options,
        click.option(
            "--long-rope", is_flag=True, help="Use LongRoPE's long factors from the first token."
        ),
        file_options,
    )(command)


def find_model(model: str) -> Path:
    """The GGUF for a path or a name, with progress shown if it must be fetched or converted."""
    from nopal.sources import resolve

    with progress_bars() as progress:
        return resolve(model, progress=progress)


def open_model(model: str, **options: Any) -> Model:
    return nopal.load(find_model(model), **options)
