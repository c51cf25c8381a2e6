"""A loaded model: immutable, and shared between threads and sessions."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from threading import Event
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np

from nopal.checks import whole
from nopal.engine import Engine
from nopal.errors import InputError, NopalError
from nopal.files import ModelFile
from nopal.graph.values import Floats
from nopal.hooks.network import Network
from nopal.hooks.scopes import Stage
from nopal.runtime.cache import Cache, Cancel
from nopal.runtime.generation import Generation
from nopal.runtime.loading import load
from nopal.runtime.prompts import Message, Prompter, Tool
from nopal.runtime.replier import Replier
from nopal.runtime.request import Request
from nopal.runtime.session import Session
from nopal.text import Tokenizer


class Model(Replier):
    """Made by `nopal.load`. Its `chat` and `generate` each run on a cache of their own."""

    def __init__(
        self,
        file: ModelFile,
        architecture: str,
        network: Network,
        prompter: Prompter,
        engine: Engine,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(prompter)
        self._file = file
        self._architecture = architecture
        self._network = network
        self._engine = engine
        self._options = options

    @property
    def path(self) -> Path:
        """The GGUF file."""
        return self._file.path

    @property
    def architecture(self) -> str:
        """The name of the plugin that runs the model."""
        return self._architecture

    @property
    def tokenizer(self) -> Tokenizer:
        return self._prompter.tokenizer

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._prompter.context

    @property
    def threads(self) -> int:
        return self._engine.threads

    @property
    def closed(self) -> bool:
        return self._engine.closed

    def session(self) -> Session:
        """A new, empty KV cache."""
        return Session(self._prompter, self._cache())

    def chat_tokens(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] | None = None
    ) -> list[int]:
        """The prompt that `chat` would use, which ends ready for the reply."""
        return self._prompter.template.encode(messages, tools)

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        pooling: Literal["mean", "last"] = "mean",
        normalize: bool = True,
        cancel: Event | None = None,
    ) -> Floats:
        """The pooled final hidden state of each text, a row each. One string gives one vector."""
        if pooling not in ("mean", "last"):
            raise InputError(f'pooling must be "mean" or "last", not {pooling!r}')
        if not isinstance(normalize, bool):
            raise InputError(f"normalize must be True or False, not {normalize!r}")
        if single := isinstance(texts, str):
            texts = [texts]
        if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping):
            raise InputError(f"texts must be a list of strings, not {type(texts).__name__}")
        self._check_open()
        hidden, call = self._network.hidden, Cancel(cancel)
        inputs = [self._prompter.raw(text, f"texts[{i}]") for i, text in enumerate(texts)]
        vectors = np.empty((len(inputs), hidden.width), np.float32)
        for row, ids in enumerate(inputs):
            (states,) = self._engine.evaluate([hidden], ids, call)
            pooled = states.mean(0, dtype=np.float64) if pooling == "mean" else states[-1]
            length = np.linalg.norm(pooled.astype(np.float64)) if normalize else 1
            vectors[row] = pooled / (length or 1)
        return vectors[0] if single else vectors

    def activations(
        self, prompt: str | Sequence[int], *, layers: int | Iterable[int] | None = None
    ) -> dict[Stage, Floats]:
        """What passes between the hooks, as (layer, stage) to an array with a row for each token.

        The layer is None for the stages outside the layers, which naming `layers` leaves out.
        NaN is returned, not refused, so that its source can be found.
        """
        self._check_open()
        stages = dict(self._network.stages)
        if layers is not None:
            count = self._network.config.layers
            named = layers if isinstance(layers, Iterable) else [layers]
            wanted = {whole("layers", layer, -count, count - 1) % count for layer in named}
            stages = {stage: value for stage, value in stages.items() if stage[0] in wanted}
        ids = self._prompter.raw(prompt, "prompt")
        arrays = self._engine.evaluate(stages.values(), ids, finite=False)
        return dict(zip(stages, arrays, strict=True))

    def close(self) -> None:
        """Free the weights, caches and threads. A call in progress raises an error."""
        self._engine.close()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path and the options, so that the other side loads the file itself."""
        self._check_open()
        arch, plugins = self._options["arch"], self._options["plugins"]
        named = {"arch": _portable(arch), "plugins": [_portable(plugin) for plugin in plugins]}
        return _reload, (str(self.path), {**self._options, **named})

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"context {self.context}"
        return f"<nopal.Model {self.architecture} {self.path.name!r}, {state}>"

    def _cache(self) -> Cache:
        self._check_open()
        return Cache(self._engine.sequence(), self._check_open)

    def _request(self, generation: Generation) -> Request:
        return Request(generation, self._cache(), own=True)

    def _check_open(self) -> None:
        if self.closed:
            raise NopalError("this model is closed")


class _Module:
    """Unpickles as the module of that name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)


def _portable(plugin: object) -> object:
    return _Module(plugin.__name__) if isinstance(plugin, ModuleType) else plugin


def _reload(path: str, options: dict[str, Any]) -> Model:
    return load(path, **options)
