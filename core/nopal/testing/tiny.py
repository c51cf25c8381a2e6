"""Tiny GGUF models with random weights."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from nopal.graph.mixing import MAX_TAPS

_WORDS = "▁the ▁a ▁is ▁my ▁name ▁Hi ▁Hello ▁world ▁user ▁assistant user assistant system ing ed"


@dataclass
class TinyModel:
    """A GGUF to edit and then write. `{arch}` in a key stands for the architecture."""

    metadata: dict[str, Any]
    tensors: dict[str, np.ndarray[Any, Any]]
    seed: int = 0
    _random: np.random.Generator = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)

    def add(self, name: str, *shape: int) -> None:
        """Add a random tensor, one for each layer if the name has `{layer}` in it."""
        layers = self.metadata["{arch}.block_count"] if "{layer}" in name else 1
        for layer in range(layers):
            values = self._random.standard_normal(shape, np.float32)
            if len(shape) > 1:
                values *= shape[-1] ** -0.5
            else:
                values = 0.2 * values + (0 if name.endswith(".bias") else 1)
            self.tensors[name.replace("{layer}", str(layer))] = values

    def remove(self, *names: str) -> None:
        """Take tensors out, from each layer if the name has `{layer}` in it."""
        for name in names:
            for layer in range(self.metadata["{arch}.block_count"] if "{layer}" in name else 1):
                del self.tensors[name.replace("{layer}", str(layer))]

    def fuse(self, name: str, *parts: str) -> None:
        """In each layer, replace the parts with one tensor that holds their rows in order."""
        for layer in range(self.metadata["{arch}.block_count"]):
            rows = [self.tensors.pop(part.replace("{layer}", str(layer))) for part in parts]
            self.tensors[name.replace("{layer}", str(layer))] = np.concatenate(rows)

    def write(self, path: str | os.PathLike[str], type: str = "F16") -> Path:
        """Write the file, with its matrices in a type that the `gguf` package can quantize to."""
        architecture = self.metadata["general.architecture"]
        writer = gguf.GGUFWriter(path, architecture)
        for key, value in self.metadata.items():
            if key != "general.architecture":
                _add_value(writer, key.replace("{arch}", architecture), value)
        for name, values in self.tensors.items():
            # As in real files, a stack of biases and a convolution's few taps stay in float32.
            small = name.endswith(".bias") or ("conv" in name and values.shape[-1] <= MAX_TAPS)
            kind = GGMLQuantizationType["F32" if values.ndim == 1 or small else type]
            data = gguf.quants.quantize(values.astype(np.float32), kind)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def tiny_model(
    architecture: str,
    *,
    layers: int = 2,
    hidden: int = 64,
    ffn: int = 96,
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int | None = None,
    context: int = 256,
    experts: int = 0,
    experts_used: int = 2,
    tied: bool = False,
    control_tokens: Sequence[str] = (),
    metadata: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> TinyModel:
    """A plain decoder with a SentencePiece vocabulary of 512 tokens.

    Ids 0 to 2 are <unk>, <s> and </s>, and `control_tokens` follow from 3. With `experts`, each
    FFN is a router and a stack of that many.
    """
    size = head_size or hidden // heads
    routing = {"{arch}.expert_count": experts, "{arch}.expert_used_count": experts_used}
    stack, ending = ((experts,), "_exps") if experts else ((), "")
    keys = {
        "general.architecture": architecture,
        "{arch}.block_count": layers,
        "{arch}.context_length": context,
        "{arch}.embedding_length": hidden,
        "{arch}.feed_forward_length": ffn,
        "{arch}.attention.head_count": heads,
        "{arch}.attention.head_count_kv": kv_heads,
        "{arch}.attention.key_length": size,
        "{arch}.attention.value_length": size,
        "{arch}.attention.layer_norm_rms_epsilon": 1e-5,
        **(routing if experts else {}),
        **_vocabulary(control_tokens, 512),
        **(metadata or {}),
    }
    model, vocab = TinyModel(keys, {}, seed), len(keys["tokenizer.ggml.tokens"])
    for name, shape in {
        "token_embd": (vocab, hidden),
        "blk.{layer}.attn_norm": (hidden,),
        "blk.{layer}.attn_q": (heads * size, hidden),
        "blk.{layer}.attn_k": (kv_heads * size, hidden),
        "blk.{layer}.attn_v": (kv_heads * size, hidden),
        "blk.{layer}.attn_output": (hidden, heads * size),
        "blk.{layer}.ffn_norm": (hidden,),
        **({"blk.{layer}.ffn_gate_inp": (experts, hidden)} if experts else {}),
        "blk.{layer}.ffn_gate" + ending: (*stack, ffn, hidden),
        "blk.{layer}.ffn_up" + ending: (*stack, ffn, hidden),
        "blk.{layer}.ffn_down" + ending: (*stack, hidden, ffn),
        "output_norm": (hidden,),
        **({} if tied else {"output": (vocab, hidden)}),
    }.items():
        model.add(f"{name}.weight", *shape)
    return model


def _vocabulary(control_tokens: Sequence[str], size: int) -> dict[str, Any]:
    types = {"<unk>": TokenType.UNKNOWN}
    types |= dict.fromkeys(("<s>", "</s>", *control_tokens), TokenType.CONTROL)
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    prefixes = [word[:end] for word in _WORDS.split() for end in range(2, len(word) + 1)]
    types |= dict.fromkeys((*prefixes, "▁", *map(chr, range(33, 127))), TokenType.NORMAL)
    types |= {chr(0x4E00 + i): TokenType.NORMAL for i in range(size - len(types))}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(types),
        "tokenizer.ggml.scores": [-float(i) for i in range(len(types))],
        "tokenizer.ggml.token_type": [int(kind) for kind in types.values()],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray | tuple):
        value = np.asarray(value).tolist() if isinstance(value, np.ndarray) else list(value)
    if type(value) is int:
        kind = GGUFValueType.UINT32 if 0 <= value < 1 << 32 else GGUFValueType.INT64
    else:
        kind = GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)
