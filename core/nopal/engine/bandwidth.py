"""The rate at which this machine reads memory, which is what bounds decoding."""

from nopal.engine.memory import allocate, require
from nopal.engine.native import chosen_isa, ffi, kernel_sets, lib
from nopal.engine.reading import READINGS
from nopal.engine.threads import Workers

_BYTES = 512 << 20  # several times any cache


def read_rate(threads: int) -> float:
    """Bytes a second: the best of several passes, since processors differ in how they read best."""
    require(_BYTES, purpose := "measuring the read rate")
    memory, workers = allocate(_BYTES, purpose), Workers(threads)
    try:
        lib.np_touch(memory, _BYTES)  # untouched pages are one page
        kernels = kernel_sets()[chosen_isa()]
        with workers as pool:
            rates = [lib.np_read_rate(kernels, pool, memory, _BYTES, way) for way in READINGS * 3]
        return float(max(rates))
    finally:
        workers.leave()
        ffi.release(memory)
