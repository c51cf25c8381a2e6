"""SmolVLM and Idefics3: a Llama that sees an image as tiles, and then whole, through SigLIP."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from nopal.plugin import Architecture, ModelFile, Tile, Tower, Vision, hookimpl, ops
from nopal_smolvlm.checkpoints import convert, convert_tower

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["convert", "convert_tower"]

AROUND = "<fake_token_around_image>"
LANCZOS = 1  # Pillow's number for it


@hookimpl
def architecture() -> Architecture:
    aliases = {
        "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "smolvlm:256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
    }
    return Architecture("smolvlm", "SmolVLM, which sees", extends="llama", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "llama" and AROUND in file.get("tokenizer.ggml.tokens", tuple, ())


@hookimpl
def tower(vision: Vision, model: ModelFile) -> Tower | None:
    if vision.kind != "idefics3" or AROUND not in model.get("tokenizer.ggml.tokens", tuple, ()):
        return None
    x = ops.add(vision.patches(), vision.positions())
    for index in range(vision.config.layers):
        x = vision.block(x, index)
    side, size = vision.get("projector.scale_factor", int), vision.get("image_size", int)
    rows = vision.linear(ops.merge(vision.layer_norm(x, "v.post_ln"), side**2), "mm.model.fc")
    longest = vision.get("preproc_image_size", int, 4 * size)
    each = (size // vision.patch_size // side) ** 2
    return Tower(rows, "<image>", partial(_layout, size, longest, each), token="<image>")


def _layout(size: int, longest: int, each: int, image: Image, most: int) -> Iterator[str | Tile]:
    while True:
        scaled = _with_long_side(image.size, longest)
        scaled = tuple(side + side % 2 if side < longest else side for side in scaled)
        stretched = _with_long_side(scaled, math.ceil(longest / size) * size)
        columns, rows = (math.ceil(side / size) for side in stretched)
        if longest <= size or (rows * columns + 1) * each <= most:
            break
        longest = max(size, longest - size)
    image = image.resize((scaled[0], scaled[1]), LANCZOS).resize(
        (columns * size, rows * size), LANCZOS
    )
    if rows * columns > 1:
        for row in range(rows):
            for column in range(columns):
                left, top = column * size, row * size
                yield f"{AROUND}<row_{row + 1}_col_{column + 1}>"
                yield Tile(image.crop((left, top, left + size, top + size)))
            yield "\n"
        yield "\n"
    yield from (f"{AROUND}<global-img>", Tile(image.resize((size, size), LANCZOS)), AROUND)


def _with_long_side(sides: tuple[int, ...], length: int) -> tuple[int, ...]:
    aspect = sides[0] / sides[1]
    if aspect >= 1:
        return length, max(1, int(length / aspect))
    return max(1, int(length * aspect)), length
