"""Where each op that mixes tokens keeps what it remembers of a sequence."""

from collections.abc import Iterable
from math import inf

from nopal.engine.native import lib
from nopal.graph import values
from nopal.graph.values import Value

PAGE: int = lib.NP_PAGE
KV_TYPES: dict[str, int] = {"f16": lib.NP_F16, "q8_0": lib.NP_Q8_0}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class CacheLayout:
    """Layers with the same window share a table of pages, so each table can drop its own old ones.

    All recurrent ops share one state, which has no pages.
    """

    def __init__(self, graph: Iterable[Value], kv_type: str) -> None:
        self.windows: list[int] = []  # by table; 0 for none
        self.page_bytes: list[int] = []
        self.state_bytes = 0
        self.offsets: dict[Value, int] = {}  # in a page, or in the state
        self.causal = True
        for value in graph:
            match value:
                case values.Attend(causal=False):
                    self.causal = False
                case values.Attend(source=None):
                    if value.window not in self.windows:
                        self.windows.append(value.window)
                        self.page_bytes.append(0)
                    table = self.windows.index(value.window)
                    self.offsets[value] = self.page_bytes[table]
                    size = lib.np_cache_bytes(KV_TYPES[kv_type], value.kv_heads, value.head_size)
                    self.page_bytes[table] += size
                case values.Conv():
                    self._reserve(value, 4 * value.width * (value.taps - 1))
                case values.Scan():
                    sizes = value.value_heads, value.key_size, value.value_size
                    self._reserve(value, lib.np_scan_bytes(*sizes))

    def first_page(self, table: int, position: int) -> int:
        """The earliest of a table's pages that the token at this position reads."""
        window = self.windows[table]
        return max(0, position - window + 1) // PAGE if window else 0

    def bytes_for(self, tokens: int, step: int = 1) -> int:
        """The most that a sequence holds on its way to this length, `step` tokens at a time."""
        pages = (
            min(pages_for(tokens), pages_for(window + step) + 2 if window else inf)
            for window in self.windows
        )
        return int(sum(n * size for n, size in zip(pages, self.page_bytes, strict=True))) + (
            2 * self.state_bytes
        )

    def _reserve(self, value: Value, size: int) -> None:
        self.offsets[value] = self.state_bytes
        self.state_bytes += -(-max(size, 1) // 64) * 64
