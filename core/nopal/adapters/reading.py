"""Find an adapter, and read it for one base model."""

import os
from dataclasses import dataclass
from pathlib import Path

from nopal import sources
from nopal.adapters.gguf import read_gguf
from nopal.adapters.pairs import Adapter, Shapes, fitted
from nopal.adapters.peft import CONFIG, WEIGHTS, read_peft
from nopal.convert.folder import Progress
from nopal.files import ModelFile
from nopal.graph import values
from nopal.hooks.conversion import Conversion
from nopal.hooks.manager import Hooks
from nopal.hooks.network import build_network


@dataclass(frozen=True)
class Base:
    """What an adapter must fit. `paired_head` is the head size if RoPE pairs adjacent rows."""

    path: Path
    layout: Conversion
    shapes: Shapes
    paired_head: int


def read_adapter(
    adapter: str | os.PathLike[str],
    file: ModelFile,
    hooks: Hooks,
    *,
    progress: Progress | None = None,
) -> Adapter:
    """Read a PEFT folder or repo, or a GGUF adapter, for the model that `hooks` make of `file`."""
    nodes = values.ordered([build_network(file, hooks).logits])
    turns = (node for node in nodes if isinstance(node, values.Rotate))
    paired = next((node.head_size for node in turns if node.rope.pairing == "adjacent"), 0)
    layout = hooks.call("adapter_layout", file=file) or Conversion(file.architecture)
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    return adapter_for(adapter, Base(file.path, layout, shapes, paired), progress)


def adapter_for(adapter: str | os.PathLike[str], base: Base, progress: Progress | None) -> Adapter:
    path = sources.adapter_path(adapter, progress=progress)
    if path.name in (CONFIG, WEIGHTS):
        path = path.parent
    files: tuple[Path, ...]
    if path.is_dir():
        files = (path / CONFIG, path / WEIGHTS)
        pairs = read_peft(path, base.layout, base.paired_head)
    else:
        files, pairs = (path,), read_gguf(path, base.layout.architecture)
    return Adapter(path, fitted(pairs, base.shapes, path, base.path), files)
