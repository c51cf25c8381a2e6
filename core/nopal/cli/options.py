"""The options that say how to open a model, shared by the commands that do."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import nopal
from nopal.cli import inputs, terminal
from nopal.cli.progress import progress_bars
from nopal.errors import InputError
from nopal.sizes import parse_size, size_text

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


def _if_given(flag: str, metavar: str, read: Callable[[str], object], help: str) -> Any:
    """An option that is a keyword of the command only when it is given."""

    def store(context: click.Context, option: click.Parameter, text: str | None) -> None:
        if text is not None:
            try:
                context.params[str(option.name)] = read(text)
            except InputError as error:
                raise click.BadParameter(str(error)) from error

    return click.option(flag, metavar=metavar, expose_value=False, callback=store, help=help)


def _draft(text: str) -> str | None:
    return {"none": None, "auto": "auto", "lookup": "lookup"}.get(text.lower(), text)


def _whole(text: str) -> int:
    return int(click.INT(text))


def _template(path: str) -> str:
    if path == "-":
        raise InputError("give a file: the standard input is for the prompt")
    return inputs.read_file(path)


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
    """Adds the keywords of `nopal.load` but for `lora`, to be passed on to `open_model`."""
    return together(
        click.option(
            "-t", "--threads", type=int, metavar="N", help="[default: the cores that are available]"
        ),
        cache_options,
        _if_given(
            "--prefix-cache",
            "SIZE",
            parse_size,
            "Memory for the prompts of finished requests, such as 512MiB; 0 keeps none.",
        ),
        _if_given(
            "--draft",
            "auto|lookup|none|MODEL",
            _draft,
            "Guess tokens ahead: from the text so far (lookup), with the model's own head too "
            "(auto), or with a head's file or a smaller model. The reply is the same.  "
            "[default: auto]",
        ),
        _if_given(
            "--draft-tokens", "N", _whole, "Guess this many a step.  [default: as many as gain]"
        ),
        _if_given("--mmproj", "FILE", str, "The image tower.  [default: the model's own]"),
        _if_given(
            "--image-tokens", "N", _whole, "Shrink an image to this many tokens.  [default: 4096]"
        ),
        click.option(
            "--long-rope", is_flag=True, help="Use LongRoPE's long factors from the first token."
        ),
        _if_given("--chat-template", "FILE", _template, "Use this Jinja template for chats."),
        file_options,
    )(command)


def lora_option(command: F) -> F:
    """Adds `lora`, for the commands that take one adapter."""
    help = "Apply a LoRA adapter: a PEFT folder or repo, or a GGUF."
    return together(_if_given("--lora", "PATH", str, help))(command)


def find_model(model: str) -> Path:
    """The GGUF for a path or a name, with progress shown if it must be fetched or converted."""
    from nopal.sources import resolve

    with progress_bars() as progress:
        return resolve(model, progress=progress)


def names_draft(options: dict[str, Any]) -> bool:
    return options.get("draft") not in (None, "auto", "lookup")


def with_paths(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `nopal.load`, with whatever they name fetched."""
    from nopal.sources import adapter_path

    found = dict(options)
    if options.get("lora") is not None:
        with progress_bars() as progress:
            found["lora"] = adapter_path(options["lora"], progress=progress)
    if names_draft(options):
        found["draft"] = find_model(options["draft"])
    if options.get("mmproj") is not None:
        found["mmproj"] = find_model(options["mmproj"])
    return found


def open_model(model: str, sees: bool = False, /, **options: Any) -> Model:
    """`nopal.load`, with progress shown for whatever must be fetched or converted."""
    from nopal.sources import mmproj

    options, path = with_paths(options), find_model(model)
    if sees and "mmproj" not in options:
        with progress_bars() as progress:
            options["mmproj"] = mmproj(path.absolute(), progress)
    loaded = nopal.load(path, **options)
    if loaded.disk_bytes and sys.stderr.isatty():
        terminal.remark(
            f"{size_text(loaded.disk_bytes)} of the weights do not fit in memory, so the model "
            "will run from disk, and more slowly."
        )
    return loaded
