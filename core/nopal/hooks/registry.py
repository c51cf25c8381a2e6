"""Find the installed plugins. One that is broken is recorded, and never stops the others."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from nopal.errors import PluginError
from nopal.files import ModelFile
from nopal.hooks.guard import guarded
from nopal.hooks.specs import Architecture
from nopal.imports import importing

ARCHITECTURES = "nopal.architectures"
EXTENSIONS = "nopal.extensions"


@dataclass(frozen=True)
class Plugin:
    """A plugin's module, or in `error` the reason why it cannot be used."""

    name: str
    package: str = ""
    version: str = ""
    module: object = None
    architecture: Architecture | None = None
    error: str = ""
    claims: Callable[[ModelFile], object] | None = field(default=None, compare=False)  # guarded
    dialect: Callable[[str, Any], Any] | None = field(default=None, compare=False)  # likewise
    tower: Callable[[Any, ModelFile], Any] | None = field(default=None, compare=False)

    @property
    def bundled(self) -> bool:
        return self.package == "nopal"


_found: dict[str, tuple[Plugin, ...]] = {}


def installed(group: str = ARCHITECTURES) -> tuple[Plugin, ...]:
    """The plugins of an entry-point group, by name, those that failed included.

    A bundled plugin whose name an outside one has taken is listed too. The name means the outside
    one, but the bundled one still runs the files that nobody else claims.
    """
    if group not in _found:
        with importing:
            if group not in _found:
                entries, unreadable = _entry_points(group)
                plugins = _settle_names([*map(_load, entries), *unreadable])
                _found[group] = tuple(_check_base(plugin, plugins) for plugin in plugins)
    return _found[group]


def find(wanted: object, group: str) -> Plugin:
    """The plugin with this name, or the one that this module or object is."""
    if not isinstance(wanted, str):
        name = getattr(wanted, "__name__", type(wanted).__name__)
        return _examine(Plugin(name, module=wanted), group)
    if group == EXTENSIONS:  # import only the one that was asked for
        entries, _ = _entry_points(group)
        named = _settle_names([_load(entry) for entry in entries if entry.name == wanted])
        known = sorted({entry.name for entry in entries})
    else:
        named = [plugin for plugin in installed(group) if plugin.name == wanted]
        known = [plugin.name for plugin in installed(group) if not plugin.error]
    if usable := _preferred([plugin for plugin in named if not plugin.error]):
        return usable[0]
    if named:
        raise PluginError(f"plugin {wanted!r} failed to load: {named[0].error}")
    kind = "extension" if group == EXTENSIONS else "architecture"
    raise PluginError(
        f"no {kind} is named {wanted!r}; installed: {', '.join(dict.fromkeys(known)) or 'none'}"
    )


def lineage(plugin: Plugin, among: Sequence[Plugin] | None = None) -> list[Plugin]:
    """The architectures that this one extends, base first, and then itself."""
    usable = [p for p in (installed() if among is None else among) if not p.error]
    line = [plugin]
    while line[0].architecture is not None and (base := line[0].architecture.extends):
        named = [p for p in usable if p.name == base and not any(_same(p, q) for q in line)]
        # A bundled plugin was tested on the bundled base, whoever has taken that name since.
        named = [p for p in named if p.bundled] if line[0].bundled else _preferred(named)
        if not named and base in (p.name for p in line):
            raise PluginError(f"plugin {plugin.name!r} extends {base!r} in a circle")
        if not named:
            raise PluginError(f"plugin {plugin.name!r} extends {base!r}, which is not available")
        line.insert(0, named[0])
    return line


def winners(rivals: Sequence[Plugin]) -> list[Plugin]:
    """Of the plugins that accept one model, those that no other takes precedence over."""
    rivals = _preferred(rivals)
    bases = [base for plugin in rivals for base in lineage(plugin)[:-1]]
    return [plugin for plugin in rivals if not any(_same(plugin, base) for base in bases)]


def alias(name: str) -> str | None:
    """The repo that an alias stands for, or None if no plugin has registered it."""
    offers = {
        plugin.architecture.aliases[name]: plugin
        for plugin in _preferred([p for p in installed() if name in _aliases(p)])
        if plugin.architecture is not None
    }
    if len(offers) > 1:
        choices = ", ".join(f"{target} (plugin {p.name!r})" for target, p in offers.items())
        raise PluginError(f"the alias {name!r} is ambiguous; name one of {choices}")
    return next(iter(offers), None)


def _aliases(plugin: Plugin) -> Sequence[str]:
    return () if plugin.error or plugin.architecture is None else list(plugin.architecture.aliases)


def _preferred(rivals: Sequence[Plugin]) -> list[Plugin]:
    """Bundled plugins yield, so that upgrading Nopal never replaces one that a user installed."""
    return [plugin for plugin in rivals if not plugin.bundled] or list(rivals)


def _same(a: Plugin, b: Plugin) -> bool:
    return a.module is b.module


def _entry_points(group: str) -> tuple[list[metadata.EntryPoint], list[Plugin]]:
    """The group's entry points, and a failure for each package whose list cannot be read.

    `metadata.entry_points` raises if any package at all has a malformed list.
    """
    entries: dict[str, metadata.EntryPoints] = {}
    unreadable = []
    for package in metadata.distributions():
        declares = False
        try:
            if declares := f"[{group}]" in (package.read_text("entry_points.txt") or ""):
                key = re.sub(r"[-_.]+", "-", package.name).lower()  # the first on the path wins
                entries.setdefault(key, package.entry_points.select(group=group))
        except Exception as error:
            if declares:
                name = package.metadata["Name"] or "unknown"
                problem = f"its entry points cannot be read: {error!r}"
                unreadable.append(Plugin(name, name, error=problem))
    return [entry for listed in entries.values() for entry in listed], unreadable


def _load(entry: metadata.EntryPoint) -> Plugin:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else ("", "")
    plugin = Plugin(entry.name, package, version)
    try:
        return _examine(replace(plugin, module=entry.load()), entry.group)
    except PluginError as error:
        return replace(plugin, error=str(error))
    except (Exception, SystemExit) as error:
        return replace(plugin, error=f"importing {entry.value} raised {error!r}")


def _examine(plugin: Plugin, group: str) -> Plugin:
    hooks = guarded(plugin.name, plugin.module)
    if group == EXTENSIONS:
        return plugin
    identity = hooks.architecture() if hasattr(hooks, "architecture") else None
    if identity is None:
        raise PluginError(f"plugin {plugin.name!r} needs the hook 'architecture'")
    if identity.name != plugin.name:  # messages give the name that the plugin gives itself
        hooks = guarded(identity.name, plugin.module)
    asked: dict[str, Any] = {n: getattr(hooks, n, None) for n in ("claims", "dialect", "tower")}
    return replace(plugin, name=identity.name, architecture=identity, **asked)


def _settle_names(plugins: list[Plugin]) -> list[Plugin]:
    """Fail the outside plugins that share a name, so that discovery order never picks one."""
    # One module under two entry points is one plugin.
    plugins = list({(p.name, p.package, id(p.module)): p for p in plugins}.values())
    settled = []
    for plugin in sorted(plugins, key=lambda p: (p.name, not p.bundled, p.package)):
        rivals = [p for p in plugins if p.name == plugin.name and not (p.error or p.bundled)]
        if len(rivals) > 1 and plugin in rivals:
            packages = " and ".join(sorted(p.package for p in rivals))
            plugin = replace(plugin, error=f"{packages} both register the name {plugin.name!r}")
        settled.append(plugin)
    return settled


def _check_base(plugin: Plugin, among: Sequence[Plugin]) -> Plugin:
    try:
        lineage(plugin, among)
    except PluginError as error:
        return replace(plugin, error=plugin.error or str(error))
    return plugin
