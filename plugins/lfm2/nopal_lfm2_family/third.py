"""LFM3: LFM2's layers with a norm after each branch, a gate on each head, and windows."""

from dataclasses import replace

import numpy as np

from nopal.plugin import Architecture, Config, Layer, ModelFile, Rope, Value, hookimpl, ops
from nopal_lfm2_family.third_checkpoints import adapter_layout, convert

__all__ = ["adapter_layout", "convert"]

BLOCK = "blk.{layer}."


@hookimpl
def architecture() -> Architecture:
    aliases = dict.fromkeys(("lfm3", "lfm3:1.7b"), "LiquidAI/LFM3-1.7B-GGUF:Q4_K_M")
    return Architecture("lfm3", "LFM3, text only", extends="lfm2", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "lfm3"


@hookimpl
def load_config(file: ModelFile) -> Config:
    c = Config.from_file(file)
    pattern = file.get("{arch}.attention.sliding_window_pattern", np.ndarray)
    window = file.get("{arch}.attention.sliding_window", int) if pattern.any() else 0
    windows = [window if local else 0 for local in pattern[: c.layers]]
    return replace(c, per_layer={**c.per_layer, "window": windows})


@hookimpl
def tensor_names() -> dict[str, str]:
    return {"output_norm": "output_norm"}


@hookimpl
def rope(layer: Layer) -> Rope:
    full = Rope.from_file(layer.file, layer.config.head_size, "halves")
    divisors = layer.tensor("rope_freqs", (full.width // 2,))  # huge ones stop the later pairs
    if not layer.config.window:
        return full.slowed(divisors.array())
    base = layer.file.get("{arch}.rope.freq_base_swa", float, 10000.0)
    return Rope.from_base(base, full.width, "halves")


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    if not (layer.config.kv_heads and layer.any_has(BLOCK + "attn_gate")):
        return None
    c, (q, k, v) = layer.config, layer.project_qkv(x)
    mixed = layer.attend(layer.rotate(q), layer.rotate(k), v)
    gate = ops.activate(layer.linear(x, BLOCK + "attn_gate", c.heads), "sigmoid")
    return layer.linear(ops.mul(mixed, gate, head_size=c.head_size), "attn_output", c.hidden)


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    for before, branch, after in (
        ("attn_norm", layer.attention, BLOCK + "post_attention_norm"),
        ("ffn_norm", layer.feed_forward, BLOCK + "post_ffw_norm"),
    ):
        added = branch(layer.norm(x, before))
        x = ops.add(x, layer.norm(added, after) if layer.any_has(after) else added)
    return x
