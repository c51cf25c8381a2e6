"""The image tower of Pixtral, Mistral Small 3.1 and Ministral 3, and its conversion."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from nopal.plugin import ModelFile, Rope, Tile, Tower, Value, Vision, hookimpl, ops
from nopal.plugin.convert import Checkpoint, Conversion, Part, layer_names

if TYPE_CHECKING:
    from PIL.Image import Image

BICUBIC = 3  # Pillow's number for it
IMG_BREAK = 12  # in each of Mistral's vocabularies that has it
BLOCK = {
    "attention_norm": "ln1",
    "ffn_norm": "ln2",
    "attention.o_proj": "attn_out",
    **{f"attention.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"feed_forward.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
}
NAMES = layer_names(BLOCK, "model.vision_tower.transformer.layers", to="v.blk.{layer}") | {
    "model.vision_tower.patch_conv": "v.patch_embd",
    "model.vision_tower.ln_pre": "v.pre_ln",
    "model.multi_modal_projector.norm": "mm.input_norm",
    "model.multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
    "model.multi_modal_projector.linear_1": "mm.1",
    "model.multi_modal_projector.linear_2": "mm.2",
}


@hookimpl
def tower(vision: Vision, model: ModelFile) -> Tower | None:
    if vision.kind != "pixtral" or "[IMG_END]" not in model.get("tokenizer.ggml.tokens", tuple, ()):
        return None
    c, side = vision.config, vision.get("spatial_merge_size", int, 1)
    vision.ignore("v.token_embd.img_break", "")  # a copy of the model's own row
    plain = Rope.from_base(10000, c.head_size, "adjacent").frequencies
    axes = (1,) * len(plain[::2]) + (2,) * len(plain[1::2])
    turn = Rope(plain[::2] + plain[1::2], "adjacent", axes=axes)

    def prepare(q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
        return ops.rope(q, turn, c.head_size), ops.rope(k, turn, c.head_size), v

    x = vision.norm(vision.patches(), "v.pre_ln")
    for index in range(c.layers):
        x = vision.block(x, index, rms=True, prepare=prepare)
    if vision.has("mm.patch_merger"):
        eps = model.get("{arch}.attention.layer_norm_rms_epsilon", float)
        block = ops.merge(ops.rms_norm(x, vision.tensor("mm.input_norm"), eps), side**2)
        by_channel = ops.concat(ops.split(block, [c.hidden] * side**2), heads=c.hidden)
        x = vision.linear(by_channel, "mm.patch_merger")
    rows = vision.linear(ops.activate(vision.linear(x, "mm.1"), "gelu"), "mm.2")
    longest = vision.get("preproc_image_size", int, 0) or vision.get("image_size", int)
    return Tower(rows, "[IMG]", partial(_layout, side * vision.patch_size, longest), token="[IMG]")


def _layout(unit: int, longest: int, image: Image, most: int) -> list[str | Tile]:
    while True:
        ratio = max(1, max(image.size) / longest)
        columns, rows = (max(1, math.ceil(math.floor(n / ratio) / unit)) for n in image.size)
        if rows * columns <= most:
            break
        longest = (max(rows, columns) - 1) * unit
    tile = Tile(image.resize((columns * unit, rows * unit), BICUBIC), row_end="[IMG_BREAK]")
    return [tile, "[IMG_END]"]


@hookimpl
def convert_tower(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "mistral3":
        return None
    checkpoint.require("hidden_act", "silu")
    checkpoint.require("projector_hidden_act", "gelu")
    checkpoint.require("vision_feature_layer", -1)
    checkpoint = checkpoint.with_defaults(
        layer_norm_eps=1e-5,
        image_mean=[0.48145466, 0.4578275, 0.40821073],
        image_std=[0.26862954, 0.26130258, 0.27577711],
    )
    metadata = {
        "clip.use_silu": True,
        "clip.vision.spatial_merge_size": checkpoint.get("spatial_merge_size", int, 2),
        "clip.vision.preproc_image_size": checkpoint.get("size", dict, {}).get("longest_edge"),
    }
    # llama.cpp takes the row of [IMG_BREAK] from this file.
    row = Part("v.token_embd.img_break", rows=slice(IMG_BREAK, IMG_BREAK + 1))
    names = NAMES | {"model.embed_tokens.weight": row}
    return Conversion(
        "pixtral", names=names, metadata=metadata, pairing="adjacent", config=checkpoint.config
    )
