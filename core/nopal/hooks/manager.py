"""Choose the plugins for a file, and call their hooks in order of precedence."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pluggy

from nopal.errors import InputError, ModelError, NopalError, NopalWarning, PluginError
from nopal.files import ModelFile
from nopal.hooks import defaults, registry, specs
from nopal.hooks.guard import guarded
from nopal.hooks.registry import Plugin
from nopal.hooks.towers import Tower, Vision
from nopal.text import Dialect, ThoughtSyntax, Tokenizer


class Hooks:
    """The hooks of one model.

    `answers` lists, for each hook, the plugins that have answered. `origins` gives, for a merged
    hook and a role, the plugin whose answer won.
    """

    def __init__(self, architecture: Plugin | None, extensions: Sequence[object] = ()) -> None:
        if isinstance(extensions, str) or not isinstance(extensions, Sequence):
            raise InputError(f"plugins must be a list of names or modules, not {extensions!r}")
        self.architecture = architecture
        self.answers: dict[str, list[str]] = {}
        self.origins: dict[tuple[str, str], str] = {}
        self._manager = pluggy.PluginManager("nopal")
        self._manager.add_hookspecs(specs)
        answers, origins = self.answers, self.origins

        def observe(name: str, hook: str, result: Any) -> None:
            if name not in answers.setdefault(hook, []):
                answers[hook].append(name)
            for role in result if isinstance(result, Mapping) else ():
                origins.setdefault((hook, role), name)

        self._lineage = registry.lineage(architecture) if architecture else []
        named = [registry.find(extension, registry.EXTENSIONS) for extension in extensions]
        for plugin in (
            Plugin("core", module=defaults),
            *self._lineage,
            *{id(plugin.module): plugin for plugin in named}.values(),
        ):
            self._manager.register(guarded(plugin.name, plugin.module, observe))

    def call(self, hook: str, **arguments: Any) -> Any:
        return getattr(self._manager.hook, hook)(**arguments)

    def dialects(self, template: str, tokenizer: Tokenizer) -> list[Dialect]:
        """The answers of this model's plugins, then of all others, the bundled ones last."""
        found: list[Dialect] = self.call("dialect", template=template, tokenizer=tokenizer)
        for plugin in sorted(registry.installed(), key=lambda plugin: plugin.bundled):
            if plugin.dialect and not plugin.error and plugin not in self._lineage:
                try:
                    found += filter(None, [plugin.dialect(template, tokenizer)])
                except NopalError as error:  # it must not stop another family's model
                    warnings.warn(str(error), NopalWarning, stacklevel=2)
        usual = ThoughtSyntax()
        return found + [Dialect(thoughts=usual)] * usual.shown_by(template, tokenizer)

    def tower(self, vision: Vision, model: ModelFile) -> Tower | None:
        """The answer of this model's plugins, or else of any other, the bundled ones last."""
        found: Tower | None = self.call("tower", vision=vision, model=model)
        for plugin in sorted(registry.installed(), key=lambda plugin: plugin.bundled):
            if plugin.tower and not plugin.error and plugin not in self._lineage:
                found = found or plugin.tower(vision, model)
        return found

    def merged(self, hook: str, **arguments: Any) -> Mapping[str, Any]:
        answers = reversed(self.call(hook, **arguments))
        return {key: value for answer in answers for key, value in answer.items()}


def claimant(file: ModelFile, arch: object = None) -> Plugin | None:
    """The architecture that `arch` names, or else the most specific one that claims the file."""
    return _match(file, arch)[0]


def hooks_for(file: ModelFile, arch: object = None, plugins: Sequence[object] = ()) -> Hooks:
    """The hooks that run this file. It is an error if no architecture claims it."""
    chosen, failures = _match(file, arch)
    if chosen is None:
        known = ", ".join(dict.fromkeys(p.name for p in registry.installed() if not p.error))
        raise ModelError(
            f"no plugin claims {file.path}, whose architecture is {file.architecture!r} "
            f"(installed: {known or 'none'}). Install a plugin for it, or start one with "
            f"`nopal new-plugin`{''.join(f'. Not asked: {failure}' for failure in failures)}"
        )
    return Hooks(chosen, plugins)


def _match(file: ModelFile, arch: object) -> tuple[Plugin | None, list[str]]:
    """The claimant, and what went wrong with the plugins that could not say."""
    if arch is not None:
        return registry.find(arch, registry.ARCHITECTURES), []
    file.get("general.architecture", str)  # its lack is the file's fault, not each plugin's
    claimants, failures = [], []
    for plugin in registry.installed():
        try:
            if plugin.error:
                failures.append(f"{plugin.name} ({plugin.error})")
            elif claims(plugin, file):
                claimants.append(plugin)
        except NopalError as error:
            failures.append(f"{plugin.name} ({error})")
    claimants = registry.winners(claimants)
    if len(claimants) > 1:
        names = " and ".join(f"{plugin.name!r} ({plugin.package})" for plugin in claimants)
        raise PluginError(
            f"plugins {names}, hook 'claims': each accepts {file.path}; "
            "choose one with --arch, or arch= in the library"
        )
    return next(iter(claimants), None), failures


def claims(plugin: Plugin, file: ModelFile) -> bool:
    return plugin.claims is not None and bool(plugin.claims(file))
