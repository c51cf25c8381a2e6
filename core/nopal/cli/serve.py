"""nopal serve"""

import signal
from pathlib import Path
from typing import Any

import click

from nopal.cli.options import model_options, open_model
from nopal.errors import NopalError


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
    default=4,
    show_default=True,
    help="KV caches to keep, which is also how many requests run at once.",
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
    **options: Any,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    try:
        from nopal.server.app import Settings
        from nopal.server.runner import Server, listen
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
    )
    # Listen first: a port that is taken should not cost a download.
    with listen(host, port) as listener, open_model(model, **options) as loaded:
        server = Server(loaded, settings)
        # uvicorn takes over this handler, and after its shutdown sends the signal on to it.
        signal.signal(signal.SIGTERM, server.handle_exit)
        address, port = listener.getsockname()[:2]
        if api_key is None and not address.startswith("127.") and address != "::1":
            click.echo("Anyone who can reach this port can use it; see --api-key.", err=True)
        shown = f"[{address}]" if ":" in address else address
        click.echo(f"Serving {settings.name} at http://{shown}:{port}/v1", err=True)
        server.run([listener])
