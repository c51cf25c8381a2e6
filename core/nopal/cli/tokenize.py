"""nopal tokenize"""

from typing import Any

import click

import nopal
from nopal.cli import inputs, terminal
from nopal.cli.options import file_options, find_model


@click.command()
@click.argument("model")
@click.argument("text", required=False)
@click.option("-f", "--file", metavar="FILE", help="Read the text from a file; - is stdin.")
@click.option("--special", is_flag=True, help="Read control tokens in the text.")
@click.option("--bos/--no-bos", default=None, help="Start with BOS.  [default: as the file says]")
@click.option("--eos/--no-eos", default=None, help="End with EOS.  [default: as the file says]")
@click.option("--ids", "ids_only", is_flag=True, help="Print the ids alone, on one line.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@file_options
def tokenize(
    model: str,
    text: str | None,
    file: str | None,
    special: bool,
    bos: bool | None,
    eos: bool | None,
    ids_only: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Show each token's id, its spelling in the vocabulary, and the piece of text that it is.

    The text is TEXT, a file or a pipe. No weights are read.
    """
    if text is not None and file is not None:
        raise click.UsageError("give TEXT or -f, not both")
    if text is None and file is None and inputs.on_terminal():
        raise click.UsageError("give the text as an argument, with -f or on a pipe")
    text = inputs.read_file(file or "-") if text is None else inputs.argument(text, "the text")
    tokenizer = nopal.load_tokenizer(find_model(model), **options)
    ids = tokenizer.encode(text, bos=bos, eos=eos, special=special)
    if ids_only:
        terminal.show(str(ids) if as_json else " ".join(map(str, ids)))
        return
    rows = [
        (id, tokenizer.token(id), tokenizer.piece(id).decode(errors="backslashreplace"))
        for id in ids
    ]
    if as_json:
        terminal.show_json([{"id": i, "token": token, "piece": piece} for i, token, piece in rows])
    else:
        quoted = [(id, token, f'"{piece}"' if piece else "") for id, token, piece in rows]
        terminal.show_table([("ID", "TOKEN", "PIECE"), *quoted])
