"""nopal rm"""

import click

from nopal.cli import terminal
from nopal.sizes import size_text


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
def rm(models: tuple[str, ...]) -> None:
    """Delete what Nopal downloaded or converted for these models.

    Your own files stay, and so do those that another program downloaded. For a folder, only its
    cached conversion is deleted.
    """
    from nopal.sources.removal import removable, remove

    for source in dict.fromkeys(map(removable, models)):  # every name is checked first
        done = remove(source)
        terminal.show(f"Removed {terminal.printable(done.name)} ({size_text(done.freed)})")
        for file, reason in done.kept.items():
            terminal.note(f"Kept {terminal.printable(file)}: {terminal.printable(reason)}")
