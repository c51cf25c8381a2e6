"""The rate at which this machine reads memory, which is what bounds decoding."""

import numpy as np

from nopal.engine.memory import allocate
from nopal.engine.native import chosen_isa, ffi, kernel_sets, lib
from nopal.engine.threads import Pool

_BYTES = 512 << 20  # several times any cache


def read_rate(threads: int) -> float:
    """Bytes a second: the best of several passes."""
    memory, pool = allocate(_BYTES, "measuring the read rate"), Pool(threads)
    try:
        np.frombuffer(ffi.buffer(memory, _BYTES), np.uint8).fill(1)  # untouched pages are one page
        kernels = kernel_sets()[chosen_isa()]
        times = [lib.np_time_read(kernels, pool.handle(), memory, _BYTES) for _ in range(8)]
        return _BYTES / float(min(times))
    finally:
        pool.close()
        ffi.release(memory)
