"""Encode float32 values as a GGUF type, with the C quantizers for the block types."""

from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from nopal.convert.native import library
from nopal.convert.quality import Energy


def encode(values: NDArray[np.float32], kind: Type) -> tuple[NDArray[Any], Energy]:
    """The stored form of whole blocks of finite values. Threads may call this side by side."""
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    if block_values == 1:
        with np.errstate(all="ignore"):
            data = quants.quantize(flat[None], kind)
            return data, Energy.between(flat, quants.dequantize(data, kind)[0])
    ffi, lib = library()
    data = np.empty(flat.size // block_values * block_bytes, np.uint8)
    energy = ffi.new("np_energy *")
    source, out = ffi.from_buffer("float[]", flat), ffi.from_buffer("uint8_t[]", data)
    if flat.size % block_values or not lib.np_quantize(kind, source, flat.size, out, energy):
        raise ValueError(f"{flat.size} values cannot be encoded as {kind.name}")
    return data, Energy(energy.signal, energy.stored, energy.noise)
