"""nopal serve"""

import ipaddress
import os
import signal
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nopal.cli import terminal
from nopal.cli.options import find_model, model_options, names_draft, with_paths
from nopal.cli.progress import progress_bars
from nopal.errors import NopalError

if TYPE_CHECKING:
    from nopal.server.catalog import Catalog

KEY_VARIABLE = "NOPAL_API_KEY"
_FOR_EVERY_MODEL = ("threads", "context", "kv_type", "prefix_cache", "draft_tokens", "image_tokens")


def _adapters(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for text in given:
        name, equals, path = text.partition("=")
        if not equals or Path(text).exists():  # trainers name folders like lr=1e-4
            name, path = Path(text).absolute().name, text
            name = name[:-5] if name.lower().endswith(".gguf") else name
        if not name or not path:
            raise click.BadParameter(f"{text!r} is neither PATH nor NAME=PATH")
        if name in adapters:
            raise click.BadParameter(f"two adapters are named {name!r}; give each as NAME=PATH")
        adapters[name] = path
    return adapters


def _keys(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    """A key that is empty usually comes from an unset variable, and must not open the server."""
    keys = list(given)
    if not keys and KEY_VARIABLE in os.environ:
        keys = os.environ[KEY_VARIABLE].split() or [""]
    if not all(key.strip() for key in keys):
        source = "a key" if given else KEY_VARIABLE
        raise click.BadParameter(f"{source} is empty; give a key, or leave it out to require none")
    if not all(key.isascii() and key.split() == [key] for key in keys):
        raise click.BadParameter("give one word of ASCII characters")
    return keys


def _names(models: tuple[str, ...]) -> dict[str, str]:
    """A file goes by its own name, unless another has the same. Anything else goes as given."""
    short = {model: Path(model).name if model.endswith(".gguf") else model for model in models}
    counts = Counter(short.values())
    return {name if counts[name] == 1 else model: model for model, name in short.items()}


def _catalog(
    models: tuple[str, ...], adapters: dict[str, str], options: dict[str, Any], allow_pull: bool
) -> "Catalog":
    """Fetch what must be fetched. The options that describe one model are for the first."""
    from nopal.server.catalog import Catalog
    from nopal.server.slots import Slot
    from nopal.sources import adapter_path

    named, small = _names(models), names_draft(options)
    for_all = _FOR_EVERY_MODEL if small else (*_FOR_EVERY_MODEL, "draft")
    shared = {name: value for name, value in options.items() if name in for_all}
    if not models and (adapters or any(options[name] for name in options.keys() - for_all)):
        raise click.UsageError(
            "give the MODEL that --lora, --draft, --mmproj, --chat-template, --long-rope, --arch, "
            "--plugin or --override-kv is for"
        )
    for name in adapters.keys() & named.keys():
        message = f"{name!r} is a model's own name; give the adapter as NAME=PATH"
        raise click.BadParameter(message, param_hint="--lora")
    slots = [Slot(name, find_model(model), shared) for name, model in named.items()]
    if slots:
        slots[0].options = with_paths(options)
        with progress_bars() as progress:
            slots[0].adapters = {n: adapter_path(p, progress=progress) for n, p in adapters.items()}
    return Catalog(slots, shared if allow_pull or not models else None)


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    help="0 picks a free port.",
)
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    metavar="KEY",
    callback=_keys,
    help="Require a key. May be repeated, and each key has a cache of its own.  "
    f"[default: the words of {KEY_VARIABLE}]",
)
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="Also answer to this name in the Host header, as behind a proxy. May be repeated.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this origin call the server. May be repeated.",
)
@click.option("--allow-pull", is_flag=True, help="Let clients download models, at /api/pull.")
@click.option(
    "--think/--no-think",
    default=None,
    help="For requests that do not say.  [default: as the model's template does]",
)
@click.option(
    "--truncate",
    is_flag=True,
    help="Cut a text that is too long to embed or rerank, for requests that do not say.",
)
@click.option("-q", "--quiet", is_flag=True, help="Log no line for each request.")
@click.option(
    "--sessions",
    type=click.IntRange(1, 1024),
    default=16,
    show_default=True,
    help="Requests that run at once.",
)
@click.option(
    "--queue",
    type=click.IntRange(0),
    default=64,
    show_default=True,
    help="Requests that may wait; any more get 429.",
)
@click.option(
    "--max-body",
    type=click.IntRange(1),
    default=32 << 20,
    show_default=True,
    metavar="BYTES",
    help="A larger request gets 413.",
)
@click.option(
    "--client-timeout",
    type=click.IntRange(1, 86400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long a client may take to send its request, or leave its response unread.",
)
@click.option(
    "--lora",
    "adapters",
    multiple=True,
    metavar="[NAME=]PATH",
    callback=_adapters,
    help="Also serve the first model with this adapter, to requests whose model is NAME. "
    "May be repeated.  [default NAME: the path's stem]",
)
@model_options
def serve(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_keys: list[str],
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    quiet: bool,
    adapters: dict[str, str],
    **options: Any,
) -> None:
    """Serve models over OpenAI's, Ollama's and Anthropic's HTTP APIs, and a chat page.

    With no MODEL, serve every model that has been downloaded.
    """
    try:
        from nopal.server import log
        from nopal.server.runner import Server, listen
        from nopal.server.settings import Settings
    except ModuleNotFoundError as error:
        raise NopalError(
            f"the server needs {error.name}, which is in Nopal's optional extra `server`: "
            "pip install starlette uvicorn llguidance"
        ) from error
    if not host:  # which a socket takes to mean every interface
        raise click.BadParameter("give an address", param_hint="--host")
    limits = ("sessions", "queue", "max_body", "client_timeout")
    given = {name: options.pop(name) for name in ("allow_pull", "think", "truncate", *limits)}
    if not quiet:
        given["log"] = log.to_stderr()
    # Listen first: a port that is taken should not cost a download.
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(address).is_loopback
        settings = Settings(
            api_keys=api_keys,
            origins=[origin.rstrip("/") for origin in origins],
            hosts=[*hosts, host],
            check_host=loopback or bool(hosts),
            **given,
        )
        catalog = _catalog(models, adapters, options, settings.allow_pull)
        with closing(catalog.pool):
            served = catalog.served()
            if len(models) == 1:  # so that its first request is quick, and a fault shows now
                catalog.pool.preload(next(iter(served.values())))
            server = Server(catalog, settings)
            # uvicorn takes over this handler, and after its shutdown sends the signal on to it.
            signal.signal(signal.SIGTERM, server.handle_exit)
            if not api_keys and not loopback:
                click.echo("Anyone who can reach this port can use it; see --api-key.", err=True)
            root = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            names = terminal.printable(", ".join(served)) or "no model until `nopal pull` gets one"
            click.echo(
                f"Serving {names}, with a chat page at {root} and APIs at {root}/v1", err=True
            )
            server.run([listener])
