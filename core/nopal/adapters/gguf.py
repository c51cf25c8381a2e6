"""An adapter as llama.cpp's converter writes it, with its rows already in the base's order."""

from pathlib import Path

import numpy as np

from nopal.adapters.pairs import Pair
from nopal.errors import ModelError
from nopal.files import ModelFile


def read_gguf(path: Path, architecture: str) -> dict[str, Pair]:
    with ModelFile(path) as file:
        if file.get("general.type", str, "model") != "adapter":
            raise ModelError(f"{path} is a model, not an adapter")
        if (kind := file.get("adapter.type", str)) != "lora":
            raise ModelError(f"{path}: adapter.type is {kind!r:.40}, and only lora is supported")
        if "adapter.alora.invocation_tokens" in file.metadata:
            raise ModelError(f"{path} is an activated LoRA, which is not supported")
        if file.architecture != architecture:
            raise ModelError(
                f"{path} is for another base model: its architecture is {file.architecture!r:.40}, "
                f"not {architecture!r}"
            )
        if others := [name for name in file.tensors if not name.endswith((".lora_a", ".lora_b"))]:
            raise ModelError(f"{path} holds {others[0]}, which is not half of a LoRA pair")
        names = dict.fromkeys(name.rpartition(".")[0] for name in file.tensors)
        return {name: _pair(file, name) for name in names}


def _pair(file: ModelFile, name: str) -> Pair:
    a, b = (file.tensors.get(f"{name}.lora_{half}") for half in "ab")
    if a is None or b is None:
        raise ModelError(f"{file.path} lacks {name}.lora_{'b' if a else 'a'}")
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]):
        raise ModelError(
            f"{file.path} adapts {name} by the shapes {a.shape} and {b.shape}; only a linear "
            "layer's pair is supported, not an embedding's or experts'"
        )
    alpha = file.get("adapter.lora.alpha", float, 0.0)
    with np.errstate(all="ignore"):
        return Pair(a.array(), b.array() * (alpha / a.shape[0] if alpha else 1.0))
