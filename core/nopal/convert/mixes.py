"""Which type each tensor gets. The K mixes choose as llama.cpp's quantizer does."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from nopal.convert.names import EMBEDDING, OUTPUT, by_layer

# The next type up, for a tensor that falls under the SNR floor.
FINER = {
    Type.Q4_0: Type.Q8_0,
    Type.Q4_K: Type.Q5_K,
    Type.Q5_K: Type.Q6_K,
    Type.Q6_K: Type.Q8_0,
    Type.Q5_0: Type.Q8_0,
    Type.Q5_1: Type.Q8_0,
    Type.Q8_0: Type.F16,
    Type.F16: Type.F32,
    Type.BF16: Type.F32,
}
_SHORT_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
# Norms, routers, convolution taps, position tables and rerankers' heads are small, and sensitive.
_EXACT = re.compile(r"_norm\.|ffn_gate_inp|conv(1d)?\.weight|^position_embd|^token_types|^cls\.")
_VALUES = re.compile(r"\.attn_(v|qkv|qkv_gate|kv_b)\.weight")


def choose_types(
    shapes: Mapping[str, tuple[int, ...]], mix: str, metadata: Mapping[str, Any]
) -> dict[str, Type]:
    """`mix` is one of `folder.TYPES`."""
    plain = Type[mix.removesuffix("_M")]
    chosen = dict.fromkeys(shapes, plain)
    head = OUTPUT if OUTPUT in shapes else EMBEDDING
    if plain == Type.Q4_0:
        chosen[head] = Type.Q8_0  # its errors go straight into the logits
    elif plain in _SHORT_ROWS:
        chosen |= _k_mix(shapes, plain, metadata)
    if GGML_QUANT_SIZES[plain][0] > 1:
        chosen["per_layer_model_proj.weight"] = Type.F16
    return {name: _fitted(name, shape, chosen[name]) for name, shape in shapes.items()}


def _fitted(name: str, shape: tuple[int, ...], kind: Type) -> Type:
    if len(shape) < 2 or not name.endswith(".weight") or _EXACT.search(name):
        return Type.F32
    while shape[-1] % GGML_QUANT_SIZES[kind][0]:
        kind = _SHORT_ROWS.get(kind, Type.F16)
    return kind


def _k_mix(
    shapes: Mapping[str, tuple[int, ...]], plain: Type, metadata: Mapping[str, Any]
) -> dict[str, Type]:
    """The tensors that get more bits than the rest."""

    def number(key: str) -> int:
        value = metadata.get(f"{metadata['general.architecture']}.{key}")
        return value if type(value) is int else 0

    layers, eight_experts = number("block_count"), number("expert_count") == 8
    heads = [OUTPUT] if OUTPUT in shapes else [EMBEDDING, "per_layer_token_embd.weight"]
    finer = dict.fromkeys(heads, Type.Q6_K)
    names = sorted(shapes, key=by_layer)
    values = [name for name in names if _VALUES.search(name)]
    for index, name in enumerate(values):
        if eight_experts:  # attention is then a small part of the model
            finer[name] = Type.Q8_0
        elif _is_sensitive(index, len(values)):
            finer[name] = Type.Q6_K
        elif plain == Type.Q4_K and layers == 80 and _shares_values(shapes, name):
            finer[name] = Type.Q5_K
    for name in names:
        if found := re.fullmatch(r"blk\.(\d+)\.ffn_down\w*\.weight", name):
            if _is_sensitive(int(found[1]), layers):
                finer[name] = Type.Q6_K
        elif eight_experts and name.endswith(".attn_k.weight"):
            finer[name] = Type.Q8_0
        elif eight_experts and name.endswith(".attn_output.weight") and plain == Type.Q4_K:
            finer[name] = Type.Q5_K
    return finer


def _is_sensitive(index: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third one between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _shares_values(shapes: Mapping[str, tuple[int, ...]], name: str) -> bool:
    """As the 70B models do, whose few value heads are cheap to keep well."""
    return shapes[name][0] < shapes[name][-1]
