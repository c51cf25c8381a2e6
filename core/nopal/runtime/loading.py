"""Open a model: from a name to a file, its plugins, its graph, its text formats and an engine."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from nopal.checks import whole
from nopal.engine import Engine, placement
from nopal.errors import InputError, ModelError, NopalWarning
from nopal.files import ModelFile
from nopal.hooks.drafting import shortlisted
from nopal.hooks.manager import Hooks, claimant, hooks_for
from nopal.hooks.network import Network, build_network
from nopal.imports import importing
from nopal.runtime.base import Foundation
from nopal.runtime.drafts import MOST_DRAFTS
from nopal.runtime.identity import Identity
from nopal.runtime.model import Model
from nopal.runtime.prompts import Prompter
from nopal.runtime.vision import IMAGE_TOKENS, Sight
from nopal.sources import draft_head, resolve
from nopal.text import Tokenizer
from nopal.text.comparing import check_same_vocabulary

Name = str | os.PathLike[str]
DRAFT_WORDS = ("auto", "lookup")
MOST_IMAGE_TOKENS = 1 << 16


def load(
    path_or_name: Name,
    *,
    threads: int | None = None,
    context: int | None = None,
    arch: object = None,
    plugins: Sequence[object] = (),
    kv_type: str = "f16",
    long_rope: bool = False,
    overrides: Mapping[str, Any] | None = None,
    chat_template: str | None = None,
    draft: Name | None = "auto",
    draft_tokens: int | None = None,
    prefix_cache: int | None = None,
    lora: Name | None = None,
    mmproj: Name | None = None,
    image_tokens: int = IMAGE_TOKENS,
) -> Model:
    """Load a GGUF file, a Hugging Face folder or repo, or an alias.

    `arch` chooses the architecture plugin and `plugins` adds extensions, each by name or as a
    module. `overrides` replace values of the file's metadata. `draft` is what guesses tokens ahead:
    "lookup" in the text itself, "auto" for that and the model's own head, a head's file, a smaller
    model, or None. `mmproj` is the image tower's file, if it cannot be found from the model.
    """
    if not isinstance(draft, str | os.PathLike | None):
        kinds = '"auto", "lookup", None, or the name of a head or a model'
        raise InputError(f"draft must be {kinds}, not {draft!r}")
    if draft_tokens is not None:
        draft_tokens = whole("draft_tokens", draft_tokens, 1, MOST_DRAFTS)
    image_tokens = whole("image_tokens", image_tokens, 1, MOST_IMAGE_TOKENS)
    options: dict[str, Any] = {
        "threads": threads,
        "context": context,
        "kv_type": kv_type,
        "long_rope": long_rope,
        "prefix_cache": prefix_cache,
    }
    with ExitStack() as on_failure, ExitStack() as held:
        file = on_failure.enter_context(open_file(path_or_name, overrides))
        draft = draft if draft is None or draft in DRAFT_WORDS else _path(draft)
        tower = None if mmproj is None else _path(mmproj)
        held.enter_context(importing)  # plugins are imported, and a fork must wait for that
        hooks = hooks_for(file, arch, plugins)
        network = _with_head(file, hooks, draft, held)
        make_prompter = cache(
            lambda context: Prompter.of(file, hooks, network.config.vocab, context, chat_template)
        )
        engine = Engine(network, meanwhile=make_prompter, **options)
        on_failure.callback(engine.close)
        prompter = make_prompter(engine.context)
        small = None
        if isinstance(draft, Path) and not network.draft_head:
            small = _draft_engine(draft, engine, file, prompter.tokenizer)
        base = Foundation(
            file=file,
            identity=Identity.of(file),
            hooks=hooks,
            engine=engine,
            prompter=prompter,
            sight=Sight(file, hooks, engine, tower, image_tokens),
            drafts=draft is not None,
            draft_engine=small,
            draft_tokens=draft_tokens,
        )
        options |= {"arch": _portable(arch), "plugins": [_portable(each) for each in plugins]}
        options |= {"overrides": dict(overrides or {}), "chat_template": chat_template}
        options |= {"draft": draft, "draft_tokens": draft_tokens}
        options |= {"mmproj": tower, "image_tokens": image_tokens}
        model = Model(base, partial(load, file.path, **options))
        model = model if lora is None else model.with_lora(lora)._owning()
        on_failure.pop_all()
    return model


def _with_head(file: ModelFile, hooks: Hooks, draft: Name | None, held: ExitStack) -> Network:
    if isinstance(draft, Path):
        return build_network(file, hooks, held.enter_context(ModelFile(draft)))
    network = build_network(file, hooks, file if draft == "auto" else None)
    if draft == "auto" and not network.draft_head and (path := draft_head(file.path)):
        try:
            return _with_head(file, hooks, path, held)
        except ModelError as error:
            warnings.warn(f"the draft head is not used: {error}", NopalWarning, stacklevel=3)
    return network


def _draft_engine(path: Path, engine: Engine, target: ModelFile, tokenizer: Tokenizer) -> Engine:
    with ModelFile(path) as file:
        hooks = hooks_for(file)
        names = target.path.name, file.path.name
        theirs = hooks.call("tokenizer", file=file)
        check_same_vocabulary(
            tokenizer, theirs, names, "one cannot draft for the other", padded=True
        )
        if (network := build_network(file, hooks)).encoder:
            raise InputError(f"{file.path.name} is an encoder, so it cannot draft")
        network = replace(network, logits=shortlisted(network.logits))
        return Engine(network, threads=engine.threads, scheduler=engine.scheduler)


def load_tokenizer(
    path_or_name: Name,
    *,
    arch: object = None,
    plugins: Sequence[object] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Load only the tokenizer. The file needs no tensors, and no plugin needs to claim it."""
    with open_file(path_or_name, overrides) as file:
        tokenizer: Tokenizer = Hooks(claimant(file, arch), plugins).call("tokenizer", file=file)
        return tokenizer


def weight_bytes(
    path_or_name: Name,
    *,
    arch: object = None,
    plugins: Sequence[object] = (),
    overrides: Mapping[str, Any] | None = None,
) -> int:
    """What `Model.weight_bytes` would be with memory to spare. Only the header is read."""
    with open_file(path_or_name, overrides) as file, importing:
        network = build_network(file, hooks_for(file, arch, plugins), file)
        return placement.wanted_bytes(placement.uses_of(network.graph))


def _path(path_or_name: object) -> Path:
    if not isinstance(path_or_name, str | os.PathLike):
        raise InputError(f"a model is given by its path or name, not {path_or_name!r}")
    return resolve(path_or_name).absolute()


def open_file(path_or_name: object, overrides: object) -> ModelFile:
    if overrides is not None and not (
        isinstance(overrides, Mapping) and all(isinstance(key, str) for key in overrides)
    ):
        raise InputError("overrides must be a dict of metadata key to value")
    return ModelFile(_path(path_or_name), overrides)


class _Module:
    """Unpickles as the module of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)


def _portable(plugin: object) -> object:
    return _Module(plugin.__name__) if isinstance(plugin, ModuleType) else plugin
