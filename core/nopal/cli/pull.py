"""nopal pull"""

import click

from nopal import sources
from nopal.cli.progress import progress_bars


@click.command()
@click.argument("model")
def pull(model: str) -> None:
    """Download or update a model, and print the path of its GGUF.

    MODEL is an alias, owner/repo, owner/repo:QUANT or an address on the hub. Safetensors are
    converted to Q8_0. Afterwards the name works offline.
    """
    from nopal.files import ModelFile

    with progress_bars() as progress:
        path = sources.pull(model, progress=progress)
    ModelFile(path).close()  # a file that is not a model should fail now, while there is a network
    click.echo(bytes(path))
