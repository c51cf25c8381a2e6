"""The names that plugins use. Text is in `nopal.plugin.text`, conversion in `.convert`."""

from nopal.errors import ModelError
from nopal.files import ModelFile, Tensor
from nopal.graph import ops
from nopal.graph.config import Config
from nopal.graph.rope import Rope
from nopal.graph.values import Value
from nopal.hooks.drafting import DraftHead
from nopal.hooks.heads import Reranker
from nopal.hooks.scopes import Layer, Scope
from nopal.hooks.specs import Architecture, hookimpl
from nopal.hooks.towers import Tile, Tower, Vision

__all__ = [
    "Architecture",
    "Config",
    "DraftHead",
    "Layer",
    "ModelError",
    "ModelFile",
    "Reranker",
    "Rope",
    "Scope",
    "Tensor",
    "Tile",
    "Tower",
    "Value",
    "Vision",
    "get_include",
    "hookimpl",
    "ops",
]


def get_include() -> str:
    """The folder that holds nopal_op.h, to give to a C compiler with -I."""
    from nopal.engine.native import FOLDER

    return str(FOLDER)
