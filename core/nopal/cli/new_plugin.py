"""nopal new-plugin"""

import re
import shutil
from pathlib import Path
from string import Template

import click

from nopal.errors import InputError
from nopal.hooks import registry

MAX_NAME = 64
_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_TEMPLATES = Path(__file__).with_name("templates")


@click.command("new-plugin")
@click.argument("name")
def new_plugin(name: str) -> None:
    """Write a package for a new architecture, with its tests, into the new folder nopal-NAME.

    NAME is what its GGUF files have as general.architecture.
    """
    _check(name)
    package = f"nopal-{name}".replace("_", "-")
    module = package.replace("-", "_")
    files = {
        "pyproject.toml": "pyproject.txt",
        "README.md": "readme.txt",
        f"{module}.py": "plugin.txt",
        f"tests/test_{module}.py": "tests.txt",
    }
    folder = Path(package)
    try:
        folder.mkdir()
    except FileExistsError:
        raise InputError(f"{folder} already exists; move it, or choose another name") from None
    try:
        (folder / "tests").mkdir()
        for target, source in files.items():
            template = Template((_TEMPLATES / source).read_text("utf-8"))
            text = template.substitute(name=name, package=package, module=module)
            (folder / target).write_text(text, "utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    click.echo(f"Wrote {folder}. The architecture is in {module}.py. To install and test it:\n")
    click.echo(f"    cd {folder}\n    pip install --editable . pytest\n    pytest")


def _check(name: str) -> None:
    if len(name) > MAX_NAME or not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.80} cannot name a plugin: use up to {MAX_NAME} lower-case letters and "
            "digits, starting with a letter, with a single - or _ between words"
        )
    for plugin in registry.installed():
        # A bundled plugin gives up its name, but two packages cannot install one module.
        taken = getattr(plugin.module, "__name__", "") if plugin.bundled else f"nopal_{plugin.name}"
        if taken.replace("-", "_") == f"nopal_{name}".replace("-", "_"):
            raise InputError(
                f"the package {plugin.package} already has the architecture {plugin.name!r}; "
                "choose another name"
            )
