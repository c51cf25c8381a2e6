"""The image tower of Qwen3-VL and Qwen3.5, and the positions that their images take."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nopal.plugin import Layer, ModelFile, Rope, Tile, Tower, Value, Vision, hookimpl, ops

if TYPE_CHECKING:
    from PIL.Image import Image

START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
BICUBIC = 3  # Pillow's number for it


@hookimpl
def rope(layer: Layer) -> Rope:
    """The pairs take the three axes in turn, while each axis's section lasts."""
    plain = Rope.from_file(layer.file, layer.config.head_size, "halves")
    sections = layer.file.get("{arch}.rope.dimension_sections", np.ndarray, ())
    if len(sections) < 3:
        return plain
    pairs = range(plain.width // 2)
    return replace(plain, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in pairs))


@hookimpl
def tower(vision: Vision, model: ModelFile) -> Tower | None:
    if vision.kind != "qwen3vl_merger" or not model.architecture.startswith(("qwen3vl", "qwen35")):
        return None
    c, side = vision.config, vision.get("spatial_merge_size", int, 2)
    x = ops.add(ops.add(vision.patches(), vision.patches(part="weight.1")), _positions(vision))
    half = Rope.from_base(10000, c.head_size // 2, "halves").frequencies
    turn = Rope(half * 2, "halves", axes=(1,) * len(half) + (2,) * len(half))

    def prepare(q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
        return ops.rope(q, turn, c.head_size), ops.rope(k, turn, c.head_size), v

    def merger(x: Value, first: str, second: str) -> Value:
        return vision.linear(ops.activate(vision.linear(x, first), "gelu"), second)

    deep = []
    for index in range(c.layers):
        x, at = vision.block(x, index, prepare=prepare), f"v.deepstack.{index}."
        if vision.has(at + "fc1"):
            normal = vision.layer_norm(ops.merge(x, side**2), at + "norm")
            deep.append(merger(normal, at + "fc1", at + "fc2"))
    rows = merger(ops.merge(vision.layer_norm(x, "v.post_ln"), side**2), "mm.0", "mm.2")
    limits = (
        vision.get("image_min_pixels", int, 1 << 16),
        vision.get("image_max_pixels", int, 1 << 24),
    )
    layout = partial(_layout, side * vision.patch_size, *limits)
    return Tower(ops.concat([rows, *deep]), START + PAD + END, layout, token=PAD)


def _positions(vision: Vision) -> Value:
    """The square table, resized bilinearly with its corners on those of the patches."""
    table = vision.tensor("v.position_embd")
    side, ends = math.isqrt(table.shape[0]), []
    for place, count in (vision.row, vision.rows), (vision.column, vision.columns):
        at = ops.divide(ops.scale(place, side - 1), ops.clamp(ops.add(count, -1), 1))
        low = ops.activate(at, "floor")
        share = ops.add(at, ops.scale(low, -1))
        high = ops.clamp(ops.add(low, 1), None, side - 1)
        ends.append([(low, ops.add(ops.scale(share, -1), 1)), (high, share)])
    corners = [
        ops.mul(ops.embed(table, ops.add(ops.scale(row, side), column)), ops.mul(down, across))
        for row, down in ends[0]
        for column, across in ends[1]
    ]
    return ops.add(ops.add(*corners[:2]), ops.add(*corners[2:]))


def _layout(unit: int, least: int, most: int, image: Image, tokens: int) -> list[str | Tile]:
    if max(image.size) > 200 * min(image.size):
        raise ValueError("this model takes no image with one side over 200 times the other")
    most = min(most, tokens * unit**2)
    least, area = min(least, most), image.width * image.height
    sides = [round(side / unit) for side in image.size]
    if math.prod(sides) * unit**2 < least:
        sides = [math.ceil(side * math.sqrt(least / area) / unit) for side in image.size]
    if math.prod(sides) * unit**2 > most:
        sides = [max(1, math.floor(side / math.sqrt(area / most) / unit)) for side in image.size]
    columns, rows = (min(side, tokens) for side in sides)
    return [START, Tile(image.resize((columns * unit, rows * unit), BICUBIC)), END]
