"""Open a model: from a name to a file, its plugins, its graph, its text formats and an engine."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nopal.errors import InputError
from nopal.files import ModelFile
from nopal.hooks.manager import Hooks, claimant, hooks_for
from nopal.hooks.network import build_network
from nopal.runtime.prompts import Prompter
from nopal.sources import resolve
from nopal.text import Tokenizer

if TYPE_CHECKING:
    from nopal.runtime.model import Model


def load(
    path_or_name: str | os.PathLike[str],
    *,
    threads: int | None = None,
    context: int | None = None,
    arch: object = None,
    plugins: Sequence[object] = (),
    kv_type: str = "f16",
    long_rope: bool = False,
    overrides: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
) -> "Model":
    """Load a GGUF file, a Hugging Face folder or repo, or an alias.

    `arch` chooses the architecture plugin and `plugins` adds extensions, each by name or as a
    module. `overrides` replace values of the file's metadata.
    """
    from nopal.engine import Engine
    from nopal.runtime.model import Model

    file = _open(path_or_name, overrides)
    try:
        hooks = hooks_for(file, arch, plugins)
        network = build_network(file, hooks)
        options: dict[str, Any] = {
            "threads": threads,
            "context": context,
            "kv_type": kv_type,
            "long_rope": long_rope,
        }
        engine = Engine(network, **options)
        prompter = Prompter.of(file, hooks, network.config.vocab, engine.context, chat_template)
    except BaseException:
        file.close()
        raise
    options |= {"arch": arch, "plugins": tuple(plugins), "overrides": dict(overrides or {})}
    options["chat_template"] = chat_template
    name = hooks.architecture.name if hooks.architecture else file.architecture
    return Model(file, name, network, prompter, engine, options)


def load_tokenizer(
    path_or_name: str | os.PathLike[str],
    *,
    arch: object = None,
    plugins: Sequence[object] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Load only the tokenizer. The file needs no tensors, and no plugin needs to claim it."""
    with _open(path_or_name, overrides) as file:
        tokenizer: Tokenizer = Hooks(claimant(file, arch), plugins).call("tokenizer", file=file)
        return tokenizer


def _open(path_or_name: object, overrides: object) -> ModelFile:
    if not isinstance(path_or_name, str | os.PathLike):
        raise InputError(f"a model is given by its path or name, not {path_or_name!r}")
    if overrides is not None and not (
        isinstance(overrides, Mapping) and all(isinstance(key, str) for key in overrides)
    ):
        raise InputError("overrides must be a dict of metadata key to value")
    return ModelFile(Path(resolve(path_or_name)).absolute(), overrides)
