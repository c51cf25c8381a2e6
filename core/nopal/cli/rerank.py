"""nopal rerank"""

from typing import Any

import click

from nopal.cli import inputs, terminal
from nopal.cli.options import lora_option, model_options, open_model
from nopal.errors import InputError


@click.command()
@click.argument("model")
@click.argument("query")
@click.argument("documents", metavar="[DOCUMENT]...", nargs=-1)
@click.option("-f", "--file", metavar="FILE", help="Read a document from each line; - is stdin.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Print only the N best.")
@click.option("--truncate", is_flag=True, help="Cut a pair that is too long, rather than fail.")
@model_options
@lora_option
def rerank(
    model: str,
    query: str,
    documents: tuple[str, ...],
    file: str | None,
    top: int | None,
    truncate: bool,
    **options: Any,
) -> None:
    """Print a line of JSON for each document, the best answer to QUERY first.

    The documents are the arguments, or the lines of a file or a pipe that are not blank.
    """
    query, found = inputs.argument(query, "the query"), inputs.texts(documents, file, "document")
    with open_model(model, **options) as loaded:
        try:
            scores = loaded.rerank(query, found, truncate=truncate)
        except InputError as error:
            raise inputs.numbered(error, "document") from error
    for index in (-scores).argsort(kind="stable")[:top].tolist():
        terminal.show_json({"index": index, "score": scores[index], "text": found[index]})
