"""Image towers: what the hook `tower` is given, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nopal.checks import whole
from nopal.errors import InputError, ModelError
from nopal.files import ModelFile
from nopal.graph import ops, values
from nopal.graph.config import MAX_CONTEXT, Config
from nopal.graph.values import Value
from nopal.hooks.scopes import Build, Scope

if TYPE_CHECKING:
    from PIL.Image import Image

QKV = tuple[Value, Value, Value]
PLACES = 4  # the numbers that follow a patch's pixels in its row


@dataclass(frozen=True)
class Tile:
    """An RGB image for one run of the tower. Its sides are whole numbers of merged patches.

    `row_end` is text that stands between each row of its tokens and the next.
    """

    image: Image
    row_end: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Tower:
    """`rows` replace the embeddings of an image's tokens.

    `marker` is what a chat template writes for an image. `layout(image, most_tokens)` gives what
    takes its place: Tiles, and text in which control tokens are spelt. `token` is the one whose id
    stands for each row; without it, or if the vocabulary lacks it, that id is 0.
    """

    rows: Value
    marker: str
    layout: Callable[[Image, int], Iterable[str | Tile]]
    token: str = field(default="", kw_only=True)


class Vision(Scope):
    """An mmproj as the hook `tower` sees it. A value has a row for each patch of a tile.

    `pixels` are normalized, by channel, row and column. `row` and `column` are the patch's place
    among `rows` and `columns`, and each is one wide. The patches that `ops.merge` joins are a
    square, row by row.
    """

    def __init__(self, file: ModelFile, call: Callable[..., Any]) -> None:
        super().__init__(Build(file, _config(file), {}, {}, call, {}))
        self.kind = file.get("clip.projector_type", str, "") or self.get("projector_type", str, "")
        self.patch_size = whole("patch_size", self.get("patch_size", int), 1, 256)
        width = 3 * self.patch_size**2
        given = values.Given((ops.constant([0] * (width + PLACES)),), width + PLACES, 0)
        parts = ops.split(given, [width, *[1] * PLACES])
        self.pixels, self.row, self.column, self.rows, self.columns = parts

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        """The value of `clip.vision.KEY`."""
        return self.file.get(f"clip.vision.{key}", kind, *default)

    def patches(self, x: Value | None = None, part: str = "weight") -> Value:
        """`v.patch_embd` times the pixels, or times x. The first part also takes any bias."""
        c, size = self.config, self.patch_size
        kernel = self.tensor("v.patch_embd", (c.hidden, 3, size, size), part)
        bias = self._bias("v.patch_embd") if part == "weight" else None
        return ops.linear(x or self.pixels, ops.view(kernel, (c.hidden, 3 * size**2)), bias)

    def positions(self) -> Value:
        """Each patch's row of `v.position_embd`, for tiles of one size."""
        index = ops.add(ops.mul(self.row, self.columns), self.column)
        side = self.get("image_size", int) // self.patch_size
        return ops.embed(self.tensor("v.position_embd", (side**2, self.config.hidden)), index)

    def project(self, x: Value, name: str) -> Value:
        """`linear`, held within any limits that the file gives for its input and its output."""
        return self._clamped(self.linear(self._clamped(x, name, "input"), name), name, "output")

    def block(
        self,
        x: Value,
        index: int,
        *,
        rms: bool = False,
        prepare: Callable[[Value, Value, Value], QKV] = lambda q, k, v: (q, k, v),
        scale: float | None = None,
    ) -> Value:
        """A pre-norm block, with whichever of GGUF's tensors it has.

        `rms` makes its norms RMS norms. `prepare` changes Q, K and V, as RoPE does.
        """
        c, at = self.config, f"v.blk.{index}."

        def norm(x: Value, name: str, width: int | None = None) -> Value:
            if name not in ("ln1", "ln2") and not self.has(at + name):
                return x
            return (self.norm if rms else self.layer_norm)(x, at + name, width)

        if self.has(at + "attn_qkv"):
            q, k, v = self.linears(norm(x, "ln1"), at + "attn_qkv", [c.hidden] * 3)
        else:
            normal = norm(x, "ln1")
            q, k, v = (self.project(normal, f"{at}attn_{role}") for role in "qkv")
        q, k, v = prepare(
            norm(q, "attn_q_norm", c.head_size), norm(k, "attn_k_norm", c.head_size), v
        )
        mixed = ops.attend(q, k, v, c.head_size, causal=False, scale=scale)
        x = ops.add(x, norm(self.project(mixed, at + "attn_out"), "attn_post_norm"))
        up, down, normal = at + "ffn_up", at + "ffn_down", norm(x, "ln2")
        if self.tensor(up).shape[-1] != c.hidden:  # older files swap the two names
            up, down = down, up
        gated = self.has(at + "ffn_gate")
        inner = self._activated(self.project(normal, at + "ffn_gate" if gated else up))
        inner = ops.mul(inner, self.project(normal, up)) if gated else inner
        return ops.add(x, norm(self.project(inner, down), "ffn_post_norm"))

    def _activated(self, x: Value) -> Value:
        if self.file.get("clip.use_gelu", bool, False):
            return ops.activate(x, "gelu_tanh")
        if self.file.get("clip.use_silu", bool, False):
            return ops.activate(x, "silu")
        return ops.mul(x, ops.activate(ops.scale(x, 1.702), "sigmoid"))

    def _clamped(self, x: Value, name: str, side: str) -> Value:
        limits = [
            self.tensor(name, part=part).array().item() if self.has(name, part) else math.nan
            for part in (f"{side}_min", f"{side}_max")
        ]
        low, high = (limit if abs(limit) < 1e38 else None for limit in limits)
        return x if low is None and high is None else ops.clamp(x, low, high)


def merged_side(rows: Value) -> int:
    """How many patches are along a side of the square that makes one of a tower's rows."""
    graph = values.ordered([rows])
    merges = [value for value in graph if isinstance(value, values.Merge)]
    counts = {merge.width // merge.inputs[0].width for merge in merges} or {1}
    if len(counts) > 1 or math.isqrt(count := counts.pop()) ** 2 != count:
        raise ModelError("a tower's merges must all be of one square number of patches")
    merged: set[Value] = set(merges)
    for value in graph:
        if value.mixes_tokens and not (isinstance(value, values.Attend) and not value.causal):
            raise ModelError("a tower's only op across patches is attend, with causal=False")
        if not merged.isdisjoint(value.inputs):
            if value.remembered or isinstance(value, values.Rotate | values.Given):
                raise ModelError(f"a tower cannot use the op {value.describe()[0]} after a merge")
            merged.add(value)
    loose = (x for v in merged.difference(merges) for x in v.inputs if x not in merged)
    if any(isinstance(value, values.Given) for value in values.ordered(loose)):
        raise ModelError("a tower cannot join a merged value with one that is not merged")
    return math.isqrt(count)


def _config(file: ModelFile) -> Config:
    if file.architecture != "clip":
        raise ModelError(f"{file.path} is not an mmproj: its architecture is {file.architecture!r}")
    hidden, heads, layers = (
        file.get(f"clip.vision.{key}", int)
        for key in ("embedding_length", "attention.head_count", "block_count")
    )
    try:
        return Config(
            layers=layers,
            hidden=hidden,
            ffn=max(file.get("clip.vision.feed_forward_length", int, 1), 1),
            heads=heads,
            kv_heads=heads,
            head_size=hidden // max(heads, 1),
            vocab=1,
            context=MAX_CONTEXT,
            norm_eps=file.get("clip.vision.attention.layer_norm_epsilon", float),
            encoder=True,
        )
    except InputError as error:
        raise ModelError(f"{file.path}: {error}") from None
