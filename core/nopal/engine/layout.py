"""Where each op that mixes tokens keeps what it remembers of a sequence."""

from collections.abc import Iterable
from math import inf

from nopal.engine.native import ffi, lib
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
        self.both_ways = False  # whether an image's tokens see the later ones
        self._kv_type = kv_type
        self._mixing = [value for value in graph if value.mixes_tokens]
        for value in self._mixing:
            match value:
                case values.Attend(causal=False):
                    self.causal = False
                case values.Attend(source=None):
                    self._page(value, value.window, _attend_bytes(value, kv_type))
                    self.both_ways |= value.both_ways
                case values.ChooseBlocks():
                    self._page(value, 0, _blocks_bytes(value))
                case values.EmbedNgrams():
                    self._reserve(value, 4 * (len(value.multipliers) - 1))
                case values.Conv():
                    self._reserve(value, 4 * value.width * value.reach)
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

    def bytes_read(self, position: int) -> int:
        """What the token at this position reads of the pages and the state."""
        total = self.state_bytes
        for value in self._mixing:
            if isinstance(value, values.ChooseBlocks):
                total += _blocks_bytes(value) * (position + 1) // PAGE
            elif isinstance(value, values.Attend):
                most = value.blocks.width * value.blocks.block if value.blocks else value.window
                seen = min(position + 1, most or position + 1)
                total += _attend_bytes(value, self._kv_type) * seen // PAGE
        return total

    def _page(self, value: Value, window: int, size: int) -> None:
        if window not in self.windows:
            self.windows.append(window)
            self.page_bytes.append(0)
        table = self.windows.index(window)
        self.offsets[value] = self.page_bytes[table]
        self.page_bytes[table] += size

    def _reserve(self, value: Value, size: int) -> None:
        self.offsets[value] = self.state_bytes
        self.state_bytes += -(-max(size, 1) // 64) * 64


def _attend_bytes(op: values.Attend, kv_type: str) -> int:
    sizes = {"heads": {"head_size": op.head_size}, "value_size": op.value_size}
    form = {"kv_heads": op.kv_heads, "kv_type": KV_TYPES[kv_type], "viewed": op.viewed}
    return int(lib.np_attend_bytes(ffi.new("np_attend *", sizes | form)))


def _blocks_bytes(op: values.ChooseBlocks) -> int:
    sizes = {"head_size": op.head_size, "block": op.block}
    return int(lib.np_blocks_bytes(ffi.new("np_choose_blocks *", sizes)))
