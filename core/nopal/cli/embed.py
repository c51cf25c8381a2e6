"""nopal embed"""

import re
from typing import Any

import click

from nopal.cli import inputs, terminal
from nopal.cli.options import lora_option, model_options, open_model
from nopal.errors import InputError

_AT_ONCE = 256  # texts that share steps, and whose vectors are held together


@click.command()
@click.argument("model")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("-f", "--file", metavar="FILE", help="Read a text from each line; - is stdin.")
@click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "last"], case_sensitive=False),
    help="Average the tokens' states, or take the first or the last token's.  "
    "[default: as the file says, or mean]",
)
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, rather than fail.")
@click.option("--normalize/--no-normalize", default=True, help="Scale to length 1.  [default: on]")
@model_options
@lora_option
def embed(
    model: str,
    texts: tuple[str, ...],
    file: str | None,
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
    asked = {name: options.pop(name) for name in ("pooling", "normalize", "truncate")}
    with open_model(model, **options) as loaded:
        for start in range(0, len(found), _AT_ONCE):
            group = found[start : start + _AT_ONCE]
            try:
                vectors = loaded.embed(group, **asked)
            except InputError as error:
                raise _numbered(error, start) from error
            for text, vector in zip(group, vectors, strict=True):
                # str() gives the fewest digits that are the same float32.
                terminal.show_json({"text": text, "embedding": [float(str(x)) for x in vector]})


def _numbered(error: InputError, start: int) -> InputError:
    """The library's message, with the texts counted from 1 over the whole input."""
    message = re.sub(r"texts\[(\d+)]", lambda at: f"text {start + int(at[1]) + 1}", str(error))
    return InputError(message.replace("truncate=True", "--truncate"))
