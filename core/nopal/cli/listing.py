"""nopal list"""

import json

import click

from nopal.cli.terminal import show_table
from nopal.sizes import size_text
from nopal.sources import cache, names


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each model's files.")
def list_models(as_json: bool) -> None:
    """Show the models that are ready to run offline, and the aliases."""
    aliases, entries = names.aliases(), cache.entries()
    sizes = {entry.name: sum(file.stat().st_size for file in entry.files) for entry in entries}

    def aliases_of(name: str) -> list[str]:
        return [alias for alias, target in aliases.items() if target.lower() == name.lower()]

    if as_json:
        models = [
            {
                "name": entry.name,
                "aliases": aliases_of(entry.name),
                "bytes": sizes[entry.name],
                "files": [str(file) for file in entry.files],
            }
            for entry in entries
        ]
        click.echo(json.dumps({"models": models, "aliases": aliases}, indent=2))
        return
    if entries:
        rows = [
            (name, size_text(size), ", ".join(aliases_of(name))) for name, size in sizes.items()
        ]
        show_table([("MODEL", "SIZE", "ALIASES"), *rows])
    else:
        click.echo("No models yet. Get one with `nopal pull NAME`.")
    ready = {name.lower() for name in sizes}
    if others := [target for target in aliases.values() if target.lower() not in ready]:
        click.echo()
        offers = [(target, ", ".join(aliases_of(target))) for target in dict.fromkeys(others)]
        show_table([("NOT DOWNLOADED", "ALIASES"), *offers])
