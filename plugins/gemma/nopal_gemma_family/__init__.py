"""Gemma 2, 3 and 4: norms on both sides of each branch, whose weights already include any + 1."""

from collections.abc import Generator

import numpy as np

from nopal.plugin import Architecture, Config, Layer, ModelFile, Rope, Value, hookimpl, ops
from nopal_gemma_family import fourth
from nopal_gemma_family.aliases import ALIASES
from nopal_gemma_family.assistant import draft_head
from nopal_gemma_family.chat import chat_template, dialect
from nopal_gemma_family.checkpoints import adapter_layout, convert
from nopal_gemma_family.tower_checkpoints import convert_tower
from nopal_gemma_family.towers import tower

__all__ = [
    "adapter_layout",
    "chat_template",
    "convert",
    "convert_tower",
    "dialect",
    "draft_head",
    "tower",
]

QKV = tuple[Value, Value, Value]
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


@hookimpl
def architecture() -> Architecture:
    return Architecture("gemma", "Gemma 2, 3 and 4", aliases=ALIASES)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("gemma2", "gemma3", "gemma4")


@hookimpl
def load_config(file: ModelFile) -> Config:
    c, second = Config.from_file(file), file.architecture == "gemma2"
    pattern = file.metadata.get(f"{file.architecture}.attention.sliding_window_pattern")
    if not isinstance(pattern, np.ndarray):
        period = file.get("{arch}.attention.sliding_window_pattern", int, 2 if second else 6)
        pattern = np.arange(1, c.layers + 1) % min(max(period, 1), c.layers + 1)
    window = c.window or (4096 if second else 0)
    short = file.get("{arch}.attention.key_length_swa", int, c.head_size)
    # No key says that the 27B models scale their scores by another size than the head's.
    size = c.hidden / c.heads if c.layers == LAYERS_OF_27B.get(file.architecture) else c.head_size
    scale = 1.0 if file.architecture in fourth.NAMES else size**-0.5
    # No key says so: Gemma 4 sees an image both ways in its windows, but for the small models.
    small, third = "per_layer_token_embd.weight" in file.tensors, file.architecture == "gemma3"
    both_ways = [
        third or (bool(local) and not second and not small) for local in pattern[: c.layers]
    ]
    return Config.from_file(
        file,
        gate_function="gelu_tanh",
        scale_embedding=c.hidden**0.5,
        scale_scores=file.get("{arch}.attention.scale", float, scale),
        cap_scores=file.get("{arch}.attn_logit_softcapping", float, 50.0 if second else 0.0),
        cap_logits=file.get("{arch}.final_logit_softcapping", float, 30.0 if second else 0.0),
        per_layer={
            "window": [window if local else 0 for local in pattern[: c.layers]],
            "head_size": [short if local else c.head_size for local in pattern[: c.layers]],
            "images_both_ways": both_ways,
        },
    )


@hookimpl
def tensor_names() -> dict[str, str]:
    return {f"{role}_norm": f"blk.{{layer}}.attn_{role}_norm" for role in "qk"}


@hookimpl
def rope(layer: Layer) -> Rope:
    file, size = layer.file, layer.config.head_size
    if layer.config.window and file.architecture != "gemma2":
        base = file.get("{arch}.rope.freq_base_swa", float, 10000.0)
        return Rope.from_base(
            base, file.get("{arch}.rope.dimension_count_swa", int, size), "halves"
        )
    plain = Rope.from_file(file, size, "halves")
    if layer.has("rope_freqs"):  # huge divisors stop the pairs that Gemma 4 does not rotate
        return plain.slowed(layer.tensor("rope_freqs", (plain.width // 2,)).array())
    return plain


@hookimpl(wrapper=True)
def project_qkv(layer: Layer) -> Generator[None, QKV, QKV]:
    q, k, v = yield
    if layer.file.architecture == "gemma2":
        return q, k, v
    size = layer.config.head_size
    return layer.norm(q, "q_norm", size), layer.norm(k, "k_norm", size), v


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    return fourth.attention(x, layer) if layer.file.architecture in fourth.NAMES else None


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    if layer.index == 0 and layer.has("per_layer_token_embd"):
        fourth.share_layer_inputs(x, layer)
    mixed = layer.attention(layer.norm(x, "attn_norm"))
    x = ops.add(x, layer.norm(mixed, "blk.{layer}.post_attention_norm"))
    fed = layer.feed_forward(layer.norm(x, "ffn_norm"))
    if layer.has("router"):
        fed = ops.add(layer.norm(fed, "blk.{layer}.post_ffw_norm_1"), fourth.experts(x, layer))
    x = ops.add(x, layer.norm(fed, "blk.{layer}.post_ffw_norm"))
    if layer.has("per_layer_token_embd"):
        x = ops.add(x, fourth.layer_input(x, layer))
    scale = "blk.{layer}.layer_output_scale"
    return ops.mul(x, layer.tensor(scale, (1,))) if layer.has(scale) else x
