"""nopal embed"""

from typing import Any

import click

from nopal.cli import inputs, terminal
from nopal.cli.options import lora_option, model_options, open_model
from nopal.errors import InputError

_ASKED = ("prompt", "dimensions", "pooling", "normalize", "truncate")
_AT_ONCE = 256  # texts that share steps, and whose vectors are held together


@click.command()
@click.argument("model")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("-f", "--file", metavar="FILE", help="Read a text from each line; - is stdin.")
@click.option("--prompt", metavar="NAME", help="One of the model's own prompts, such as query.")
@click.option("--dimensions", type=int, metavar="N", help="Keep the first N values of a vector.")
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
    """Print a line of JSON for each text, with its vector.

    The texts are the arguments, or the lines of a file or a pipe that are not blank.
    """
    found = inputs.texts(texts, file, "text")
    asked = {name: options.pop(name) for name in _ASKED}
    with open_model(model, **options) as loaded:
        for start in range(0, len(found), _AT_ONCE):
            group = found[start : start + _AT_ONCE]
            try:
                vectors = loaded.embed(group, **asked)
            except InputError as error:
                raise inputs.numbered(error, "text", start) from error
            for text, vector in zip(group, vectors, strict=True):
                # str() gives the fewest digits that are the same float32.
                terminal.show_json({"text": text, "embedding": [float(str(x)) for x in vector]})
