"""An adapter's low-rank pairs, laid out for the C executor."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from nopal.engine.native import ffi, lib
from nopal.engine.weights import Weights
from nopal.files import Tensor
from nopal.graph.values import Floats


class Lora:
    """`pairs` has the (a, b) to add as b @ a to each matrix. `table` is the np_lora of each."""

    def __init__(self, pairs: Mapping[Tensor, tuple[Floats, Floats]], weights: Weights) -> None:
        self.table = ffi.new("np_lora[]", len(weights.numbers))
        self.rank = 0
        self._kept: list[Any] = []
        digest = hashlib.blake2b(digest_size=16)
        for tensor, (a, b) in pairs.items():
            used = b.any(axis=0)  # a part of a fused matrix has no use for the others' ranks
            if not used.any() or not a[used].any():
                continue
            # With their largest values at 1, neither overflows f16 nor sinks into its denormals.
            peaks = float(np.abs(a[used]).max()), float(np.abs(b).max())
            rows = np.pad(a[used] / peaks[0], ((0, 0), (0, -a.shape[1] % 32))).astype(
                np.float16, order="C"
            )
            tall = np.ascontiguousarray(b[:, used] / peaks[1], np.float16)
            panels = np.zeros((-(-len(b) // lib.NP_PANEL) * lib.NP_PANEL, len(rows)), np.float16)
            lib.np_pack(lib.NP_F16, _bytes(tall), *tall.shape, _bytes(panels))
            self._kept += [rows, panels]
            self.rank = max(self.rank, len(rows))
            self.table[weights.numbers[tensor]] = {
                "a": ffi.from_buffer("uint16_t[]", rows),
                "b": _bytes(panels),
                "rank": len(rows),
                "scale": peaks[0] * peaks[1],
            }
            for part in (repr((weights.numbers[tensor], peaks)).encode(), rows.data, panels.data):
                digest.update(part)
        self.digest = digest.digest()


def _bytes(array: Any) -> Any:
    return ffi.from_buffer("uint8_t[]", array)
