"""nopal serve"""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nopal.cli.options import model_options, open_model
from nopal.cli.progress import progress_bars
from nopal.errors import NopalError

if TYPE_CHECKING:
    from nopal import Model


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


def _adapted(model: "Model", adapters: dict[str, str]) -> dict[str, "Model"]:
    from nopal.sources import adapter_path

    with progress_bars() as progress:
        paths = {name: adapter_path(path, progress=progress) for name, path in adapters.items()}
    return {name: model.with_lora(path) for name, path in paths.items()}


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    help="0 picks a free port.",
)
@click.option(
    "--api-key", envvar="NOPAL_API_KEY", show_envvar=True, help="Require this bearer token."
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this origin call the server. May be repeated.",
)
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
    default=8 << 20,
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
    help="Also serve the model with this adapter, to requests whose model is NAME. "
    "May be repeated.  [default NAME: the path's stem]",
)
@model_options
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    sessions: int,
    queue: int,
    max_body: int,
    client_timeout: int,
    adapters: dict[str, str],
    **options: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    try:
        from nopal.server.runner import Server, listen
        from nopal.server.settings import Settings
    except ModuleNotFoundError as error:
        raise NopalError(
            f"the server needs {error.name}, which is in Nopal's optional extra `server`: "
            "pip install fastapi uvicorn llguidance"
        ) from error
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise click.BadParameter("give one word of ASCII characters", param_hint="--api-key")
    if not host:  # which a socket takes to mean every interface
        raise click.BadParameter("give an address", param_hint="--host")
    settings = Settings(
        name=Path(model).name if model.endswith(".gguf") else model,
        api_key=api_key,
        origins=[origin.rstrip("/") for origin in origins],
        sessions=sessions,
        queue=queue,
        max_body=max_body,
        client_timeout=client_timeout,
    )
    if settings.name in adapters:
        message = f"{settings.name!r} is the model's own name; give the adapter as NAME=PATH"
        raise click.BadParameter(message, param_hint="--lora")
    # Listen first: a port that is taken should not cost a download.
    with listen(host, port) as listener, open_model(model, **options) as loaded:
        server = Server(loaded, settings, _adapted(loaded, adapters))
        # uvicorn takes over this handler, and after its shutdown sends the signal on to it.
        signal.signal(signal.SIGTERM, server.handle_exit)
        address, port = listener.getsockname()[:2]
        if api_key is None and not address.startswith("127.") and address != "::1":
            click.echo("Anyone who can reach this port can use it; see --api-key.", err=True)
        shown = f"[{address}]" if ":" in address else address
        names = ", ".join([settings.name, *adapters])
        click.echo(f"Serving {names} at http://{shown}:{port}/v1", err=True)
        server.run([listener])
