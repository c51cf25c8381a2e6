"""nopal list-archs"""

from typing import Any

import click

from nopal.cli import terminal
from nopal.hooks import registry


@click.command("list-archs")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_archs(as_json: bool) -> None:
    """Show the installed architectures and extensions, and those that failed to load."""
    groups = {
        "architecture": list(map(_describe, registry.installed(registry.ARCHITECTURES))),
        "extension": list(map(_describe, registry.installed(registry.EXTENSIONS))),
    }
    if as_json:
        terminal.show_json({f"{kind}s": plugins for kind, plugins in groups.items()}, indent=2)
        return
    rows: list[list[str]] = []
    for kind, plugins in groups.items():
        if plugins:
            rows += [[""] * 4] if rows else []
            rows.append([kind.upper(), "PACKAGE", "VERSION", "SUMMARY"])
            rows += [[p["name"], p["package"], p["version"], _summary(p)] for p in plugins]
    terminal.show_table(rows)


def _describe(plugin: registry.Plugin) -> dict[str, Any]:
    identity = plugin.architecture
    docstring = (plugin.module and plugin.module.__doc__) or ""
    return {
        "name": plugin.name,
        "package": plugin.package,
        "version": plugin.version,
        "summary": identity.summary if identity else str(docstring).strip().partition("\n")[0],
        "extends": identity.extends if identity else None,
        "aliases": dict(identity.aliases) if identity else {},
        "yields_to": _namesake(plugin),
        "error": plugin.error or None,
    }


def _namesake(plugin: registry.Plugin) -> str | None:
    """The outside package that has taken a bundled plugin's name."""
    if not plugin.bundled or plugin.error:
        return None
    owner = registry.find(plugin.name, registry.ARCHITECTURES)
    return None if owner.bundled else owner.package


def _summary(plugin: dict[str, Any]) -> str:
    if plugin["error"]:
        return f"FAILED: {plugin['error']}"
    notes = {"extends": plugin["extends"], "yields to": plugin["yields_to"]}
    return f"{plugin['summary']}" + "".join(f" ({k} {v})" for k, v in notes.items() if v)
