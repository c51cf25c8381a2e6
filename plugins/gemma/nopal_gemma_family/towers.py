"""The image towers of Gemma 3, which is SigLIP, and of Gemma 4."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from nopal.plugin import ModelFile, Rope, Tile, Tower, Value, Vision, hookimpl, ops

if TYPE_CHECKING:
    from PIL.Image import Image

BILINEAR, BICUBIC = 2, 3  # Pillow's numbers for them
FOURTH_TOKENS = 280  # no key gives it


@hookimpl
def tower(vision: Vision, model: ModelFile) -> Tower | None:
    if (vision.kind, model.architecture) == ("gemma3", "gemma3"):
        return _third(vision)
    return _fourth(vision) if (vision.kind, model.architecture) == ("gemma4v", "gemma4") else None


def _third(vision: Vision) -> Tower:
    x, size = ops.add(vision.patches(), vision.positions()), vision.get("image_size", int)
    for index in range(vision.config.layers):
        x = vision.block(x, index)
    x = _pooled(vision.layer_norm(x, "v.post_ln"), vision.get("projector.scale_factor", int, 4))
    stored = vision.tensor("mm.input_projection")
    projection = ops.view(stored, stored.shape, transposed=True)

    def layout(image: Image, most: int) -> list[str | Tile]:
        tile = Tile(image.resize((size, size), BILINEAR))
        return ["\n\n<start_of_image>", tile, "<end_of_image>\n\n"]

    return Tower(
        ops.linear(vision.norm(x, "mm.soft_emb_norm"), projection), "<start_of_image>", layout
    )


def _fourth(vision: Vision) -> Tower:
    c, half = vision.config, vision.config.head_size // 2
    x = vision.patches(ops.add(ops.scale(vision.pixels, 2), -1))
    count = vision.tensor("v.position_embd").shape[-2]
    table = ops.view(vision.tensor("v.position_embd", (2, count, c.hidden)), (2 * count, c.hidden))
    x = ops.add(
        x, ops.add(ops.embed(table, vision.column), ops.embed(table, ops.add(vision.row, count)))
    )
    frequencies = Rope.from_base(100, half, "halves").frequencies
    ropes = [Rope(frequencies, "halves", axes=(axis,) * (half // 2)) for axis in (2, 1)]

    def turned(x: Value) -> Value:
        halves = zip(ops.split(x, [half, half], heads=c.heads), ropes, strict=True)
        return ops.concat([ops.rope(part, rope, half) for part, rope in halves], heads=c.heads)

    def prepare(q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
        return turned(q), turned(k), ops.rms_norm(v, None, c.norm_eps, size=c.head_size)

    for index in range(c.layers):
        x = vision.block(x, index, rms=True, prepare=prepare, scale=1)
    side = vision.get("projector.scale_factor", int, 3)
    x = ops.scale(_pooled(x, side), c.hidden**0.5)
    if vision.has("v.std_bias", ""):
        bias, scale = (
            vision.tensor(f"v.std_{name}", (c.hidden,), "") for name in ("bias", "scale")
        )
        x = ops.mul(ops.add(x, ops.scale(ops.constant(bias), -1)), scale)
    rows = vision.project(ops.rms_norm(x, None, c.norm_eps), "mm.input_projection")
    # With no token, a row has the id of padding, which is what the layers' own embeddings want.
    return Tower(rows, "<|image|>", partial(_fourth_layout, side * vision.patch_size))


def _fourth_layout(unit: int, image: Image, most: int) -> list[str | Tile]:
    tokens, (width, height) = min(most, FOURTH_TOKENS), image.size
    factor = math.sqrt(tokens * unit**2 / (width * height))
    columns, rows = (math.floor(factor * side / unit) for side in image.size)
    if not (rows and columns):
        columns, rows = (max(1, min(n, tokens)) for n in (width // height, height // width))
    return ["<|image>", Tile(image.resize((columns * unit, rows * unit), BICUBIC)), "<image|>"]


def _pooled(x: Value, side: int) -> Value:
    return ops.weighted_sum(ops.merge(x, side**2), ops.constant([side**-2] * side**2))
