"""Random matrices of every type that has a kernel."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T

# The bytes of a block that are f16 scales. All its other bytes are valid with any value.
SCALES = {
    T.Q4_0: [0],
    T.Q4_1: [0, 2],
    T.Q5_0: [0],
    T.Q5_1: [0, 2],
    T.Q8_0: [0],
    T.IQ4_NL: [0],
    T.MXFP4: [],
    T.Q2_K: [80, 82],
    T.Q3_K: [108],
    T.Q4_K: [0, 2],
    T.Q5_K: [0, 2],
    T.Q6_K: [208],
    T.IQ4_XS: [0],
    T.NVFP4: [],
    T.IQ1_S: [0],
    T.IQ1_M: [],
    T.IQ2_XXS: [0],
    T.IQ2_XS: [0],
    T.IQ2_S: [0],
    T.IQ3_XXS: [0],
    T.IQ3_S: [0],
    T.TQ1_0: [52],
    T.TQ2_0: [64],
}
FLOATS = [T.F32, T.F16, T.BF16]


def random_matrix(rng, kind, rows, columns, fill=None):
    """A tensor's bytes and type. `fill` sets every byte but the f16 scales."""
    if kind in FLOATS:
        return gguf.quants.quantize(rng.standard_normal((rows, columns), np.float32), kind), kind
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * columns // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    if kind == T.MXFP4:
        blocks[:, 0] = rng.integers(118, 124, len(blocks))  # its scale is a power of two
    if kind == T.IQ1_M:
        blocks[:, 55] &= 0xBF  # the top bit of its scale's exponent
    for at in SCALES[kind]:
        deltas = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = deltas.view(np.uint8)
    return blocks.reshape(rows, -1), kind
