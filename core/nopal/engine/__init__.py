"""Lower a graph, and run sequences of tokens through it on the C executor."""

from nopal.engine.engine import Engine
from nopal.engine.native import top_k

__all__ = ["Engine", "top_k"]
