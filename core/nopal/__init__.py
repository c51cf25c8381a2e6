"""Run GGUF language models on the CPU."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from nopal.errors import (
    CancelledError,
    ContextError,
    InputError,
    ModelError,
    NopalError,
    NopalWarning,
    OutOfMemoryError,
    PluginError,
)
from nopal.imports import importing as _importing

__all__ = [
    "CallDelta",
    "CancelledError",
    "ContextError",
    "InputError",
    "Logprob",
    "Model",
    "ModelError",
    "NopalError",
    "NopalWarning",
    "OutOfMemoryError",
    "Piece",
    "PluginError",
    "Reply",
    "Score",
    "Session",
    "Stats",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "load",
    "load_tokenizer",
]

if _TYPE_CHECKING:
    from nopal.runtime.loading import load, load_tokenizer
    from nopal.runtime.model import Model
    from nopal.runtime.reply import CallDelta, Piece, Reply, Stats
    from nopal.runtime.scoring import Score
    from nopal.runtime.session import Session
    from nopal.runtime.stream import Stream
    from nopal.sampling.sampler import Logprob
    from nopal.text import Tokenizer, ToolCall

    __version__: str
else:
    # Each name is imported at its first use, so that `import nopal` does not load even numpy.
    _HOMES = {
        "load": "runtime.loading",
        "load_tokenizer": "runtime.loading",
        "Model": "runtime.model",
        "CallDelta": "runtime.reply",
        "Piece": "runtime.reply",
        "Reply": "runtime.reply",
        "Stats": "runtime.reply",
        "Score": "runtime.scoring",
        "Session": "runtime.session",
        "Stream": "runtime.stream",
        "Logprob": "sampling.sampler",
        "Tokenizer": "text",
        "ToolCall": "text",
    }

    def __getattr__(name: str) -> object:
        if name != "__version__" and name not in _HOMES:
            raise AttributeError(f"module 'nopal' has no attribute {name!r}")
        with _importing:
            if name == "__version__":
                return _import_module("importlib.metadata").version("nopal")
            globals()[name] = getattr(_import_module(f"nopal.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
