"""The rate at which this machine reads memory, which is what bounds decoding."""

import numpy as np

from nopal.engine.memory import allocate
from nopal.engine.native import chosen_isa, ffi, kernel_sets, lib
from nopal.engine.threads import Pool

_BYTES = 512 << 20  # several times any cache
_WAYS = ((1, 0), (1, 4096), (4, 0), (4, 1024))  # streams for each thread, and bytes of prefetch


def read_rate(threads: int) -> float:
    """Bytes a second: the best of several passes, since processors differ in how they read best."""
    memory, pool = allocate(_BYTES, "measuring the read rate"), Pool(threads)
    try:
        np.frombuffer(ffi.buffer(memory, _BYTES), np.uint8).fill(1)  # untouched pages are one page
        kernels = kernel_sets()[chosen_isa()]
        rates = [
            lib.np_read_rate(kernels, pool.handle(), memory, _BYTES, *way) for way in _WAYS * 4
        ]
        return float(max(rates))
    finally:
        pool.close()
        ffi.release(memory)
