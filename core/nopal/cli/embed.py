"""nopal embed"""

from typing import Any, Literal

import click

from nopal.cli import inputs, terminal
from nopal.cli.options import model_options, open_model
from nopal.errors import InputError


@click.command()
@click.argument("model")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("-f", "--file", metavar="FILE", help="Read a text from each line; - is stdin.")
@click.option(
    "--pooling",
    type=click.Choice(["mean", "last"]),
    default="mean",
    show_default=True,
    help="Average the tokens' states, or take the last token's.",
)
@click.option("--normalize/--no-normalize", default=True, help="Scale to length 1.  [default: on]")
@model_options
def embed(
    model: str,
    texts: tuple[str, ...],
    file: str | None,
    pooling: Literal["mean", "last"],
    normalize: bool,
    **options: Any,
) -> None:
    """Print a line of JSON for each text, with its pooled hidden state.

    The texts are the arguments, or the lines of a file or a pipe that are not blank.
    """
    found = [inputs.argument(text, "a text") for text in texts]
    if file is not None or not (texts or inputs.on_terminal()):
        found += [line for line in inputs.read_file(file or "-").split("\n") if line.strip()]
    if not found:
        raise click.UsageError("there is no text; give some as arguments, with -f or on a pipe")
    with open_model(model, **options) as loaded:
        for number, text in enumerate(found, 1):
            try:
                vector = loaded.embed(text, pooling=pooling, normalize=normalize)
            except InputError as error:
                raise InputError(f"text {number}: {error}") from error
            # str() gives the fewest digits that are the same float32.
            terminal.show_json({"text": text, "embedding": [float(str(x)) for x in vector]})
