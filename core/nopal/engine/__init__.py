"""Lower a graph, and run it on the C executor."""

from nopal.engine.engine import Engine
from nopal.engine.native import top_k
from nopal.engine.sequence import Sequence

__all__ = ["Engine", "Sequence", "top_k"]
