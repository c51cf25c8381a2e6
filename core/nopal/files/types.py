"""GGUF's numbers for the types of tensors, values and tokens.

The `gguf` package has these too, but importing it takes from 0.1 s to, with mistral-common
installed, 0.5 s. So a load imports it only for a tensor type that is not listed here.
"""

from functools import cache

from nopal.imports import importing

STRING, ARRAY = 8, 9
# The other types of a metadata value, as formats for `struct`.
SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?"}
SCALARS |= {10: "<Q", 11: "<q", 12: "<d"}

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

F32, F16 = 0, 1
_COMMON = {
    F32: ("F32", 1, 4),
    F16: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
}
# Types that llama.cpp has and the `gguf` package lacks. They are named in order to be refused.
NEWER = {42: "Q2_0", 43: "F8_E4M3"}


class TensorType(int):
    """A type's number, so it equals that member of `gguf.GGMLQuantizationType`."""

    name: str
    block_values: int
    block_bytes: int


@cache
def tensor_type(code: int) -> TensorType:
    """Raises ValueError if there is no such type."""
    kind = TensorType(code)
    kind.name, kind.block_values, kind.block_bytes = _COMMON.get(code) or _rare(code)
    return kind


def _rare(code: int) -> tuple[str, int, int]:
    with importing:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    kind = GGMLQuantizationType(code)
    if kind not in GGML_QUANT_SIZES:
        raise ValueError(f"{kind.name} has no size")
    return kind.name, *GGML_QUANT_SIZES[kind]
