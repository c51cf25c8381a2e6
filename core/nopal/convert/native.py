"""The converter's own C library, through cffi. It is opened when first used."""

from functools import cache
from typing import Any

import cffi
import numpy as np
from numpy.typing import NDArray

from nopal.engine.native import FOLDER


@cache
def library() -> tuple[Any, Any]:
    ffi = cffi.FFI()
    lines = (FOLDER / "quantize.h").read_text().splitlines()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    return ffi, ffi.dlopen(str(next(FOLDER.glob("libnopal_quantize.*"))))


def widen(halves: NDArray[np.float16]) -> NDArray[np.float32]:
    """`astype`, but quick enough for one reading thread to feed many that quantize."""
    ffi, lib = library()
    out = np.empty(halves.shape, np.float32)
    source = ffi.from_buffer("uint16_t[]", np.ascontiguousarray(halves))
    lib.np_widen(source, out.size, ffi.from_buffer("float[]", out))
    return out
