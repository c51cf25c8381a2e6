"""Encode float32 values as a GGUF type, with the C quantizers for the block types."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from nopal.convert.native import library
from nopal.convert.quality import Energy

SEARCHED = (Type.Q4_0, Type.Q5_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K)
_SAMPLED_ROWS = 1024


def column_importance(chunks: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
    """How much an error counts in each column of a linear layer, judged by its first rows.

    Training leaves small weights in the columns whose inputs are large, and there an error costs
    most. So a column that is weaker than the median counts for more, up to a hundredfold.
    """
    power, left = np.zeros(1), _SAMPLED_ROWS
    for chunk in chunks:
        power = power + np.einsum("ij,ij->j", chunk[:left], chunk[:left], dtype=np.float64)
        if (left := left - len(chunk)) <= 0:
            break
    with np.errstate(all="ignore"):  # fmax passes over the NaN of a matrix of zeros
        return np.fmax(1, 1 / (power / np.median(power) + 0.01)).astype(np.float32)


def encode(
    values: NDArray[np.float32], kind: Type, importance: NDArray[np.float32] | None = None
) -> tuple[NDArray[Any], Energy]:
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
    weights = np.ones(block_values, np.float32) if importance is None else importance
    source, weighing = (ffi.from_buffer("float[]", array) for array in (flat, weights))
    out = ffi.from_buffer("uint8_t[]", data)
    whole = flat.size % weights.size == weights.size % block_values == 0
    if not (
        whole and lib.np_quantize(kind, source, flat.size, weighing, weights.size, out, energy)
    ):
        raise ValueError(f"{flat.size} values cannot be encoded as {kind.name}")
    return data, Energy(energy.signal, energy.stored, energy.noise)
