"""Phi-3, Phi-3.5 and Phi-4-mini: fused projections, NeoX pairs and LongRoPE."""

import math
from dataclasses import replace

from nopal.plugin import Architecture, Config, Layer, ModelFile, Rope, hookimpl
from nopal_phi3.chat import chat_template, tokenizer
from nopal_phi3.checkpoints import convert

__all__ = ["chat_template", "convert", "tokenizer"]


@hookimpl
def architecture() -> Architecture:
    phi35 = "bartowski/Phi-3.5-mini-instruct-GGUF:Q4_K_M"
    aliases = dict.fromkeys(("phi3.5", "phi3.5:mini", "phi-3.5", "phi-3.5-mini"), phi35)
    aliases["phi3.5:3.8b"] = phi35
    phi3 = "bartowski/Phi-3-mini-4k-instruct-GGUF:Q4_K_M"
    aliases |= dict.fromkeys(("phi3", "phi3:mini", "phi3:3.8b"), phi3)
    phi4 = "unsloth/Phi-4-mini-instruct-GGUF:Q4_K_M"
    aliases |= dict.fromkeys(("phi4-mini", "phi4-mini:3.8b"), phi4)
    return Architecture("phi3", "Phi-3 4K and 128K, Phi-3.5, Phi-4-mini", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "phi3"


@hookimpl
def load_config(file: ModelFile) -> Config:
    config = Config.from_file(file)
    # Early files of the 4K models lack the key, though they were trained with this window.
    early = config.context == 4096 and "phi3.attention.sliding_window" not in file.metadata
    return replace(config, window=2047) if early else config


@hookimpl
def tensor_names() -> dict[str, str]:
    return {"gate_up": "blk.{layer}.ffn_up"}


@hookimpl
def fused_weights(config: Config, file: ModelFile) -> dict[str, dict[str, range]]:
    q, kv, ffn = config.heads * config.head_size, config.kv_heads * config.head_size, config.ffn
    fused = {}
    if "blk.0.attn_q.weight" not in file.tensors:
        fused["qkv"] = {"q": range(q), "k": range(q, q + kv), "v": range(q + kv, q + 2 * kv)}
    if "blk.0.ffn_gate.weight" not in file.tensors:
        fused["gate_up"] = {"gate": range(ffn), "up": range(ffn, 2 * ffn)}
    return fused


@hookimpl
def rope(layer: Layer) -> Rope:
    file = layer.file
    plain = Rope.from_file(file, layer.config.head_size, "halves")
    if not layer.has("rope_factors_long"):
        return plain
    short, long = (
        plain.slowed(layer.tensor(role, (plain.width // 2,)).array())
        for role in ("rope_factors_short", "rope_factors_long")
    )
    trained = file.get("{arch}.rope.scaling.original_context_length", int)
    stretched = 1 < trained < layer.config.context
    usual = math.sqrt(math.log(layer.config.context, trained)) if stretched else 1.0
    magnitude = file.get("{arch}.rope.scaling.attn_factor", float, usual)
    return replace(
        short, magnitude=magnitude, long_frequencies=long.frequencies, long_after=trained
    )
