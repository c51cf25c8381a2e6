"""A model's image tower, which is loaded for the first image, and the images of one prompt."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nopal import sources
from nopal.engine import Engine
from nopal.engine.spans import Patches, Span
from nopal.errors import ContextError, InputError, ModelError, NopalError, PluginError
from nopal.files import ModelFile
from nopal.graph import values
from nopal.graph.values import Floats
from nopal.hooks.manager import Hooks
from nopal.hooks.network import Network, check_all_used
from nopal.hooks.towers import Tile, Vision, merged_side
from nopal.imports import importing
from nopal.runtime.identity import Identity
from nopal.text import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_TOKENS = 4096
MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 1 << 30
_CONTEXTS = 8  # that a conversation's images may fill, before old turns are dropped


class LoadedTower:
    def __init__(self, path: Path, model: ModelFile, hooks: Hooks, engine: Engine) -> None:
        with ModelFile(path) as file:
            vision = Vision(file, hooks.call)
            if (tower := hooks.tower(vision, model)) is None:
                raise ModelError(
                    f"no plugin runs {path}, a tower of the kind {vision.kind!r}, with "
                    f"{model.path.name}, a {model.architecture!r} model; it may be another model's"
                )
            if tower.rows.width != (width := _image_width(engine)):
                raise ModelError(
                    f"{path} belongs to another model: its rows are {tower.rows.width} wide, and "
                    f"{model.path.name} takes {width or 'none'}"
                )
            for name in file.tensors:
                if name.startswith(("a.", "mm.a.")):  # the same file may hear
                    vision.ignore(name, "")
            vision._build.apply_scales(tower.rows)
            check_all_used(vision._build, hooks)
            self.tower, self._patch, self._side = tower, vision.patch_size, merged_side(tower.rows)
            self._mean, self._spread = (_channels(vision, key) for key in ("mean", "std"))
            self._identity = Identity.of(file)
            network = Network(vision.config, tower.rows, {})
            self.engine = Engine(network, threads=engine.threads, scheduler=engine.scheduler)

    def patches(self, pixels: NDArray[np.uint8]) -> Patches:
        (rows, left), (columns, over) = (
            divmod(n, self._patch * self._side) for n in pixels.shape[:2]
        )
        if left or over or not rows * columns or pixels.shape[2:] != (3,):
            raise ValueError(f"a tile of shape {pixels.shape} is not RGB in whole merged patches")
        digest = hashlib.sha256(repr((self._identity.digest, pixels.shape)).encode())
        digest.update(pixels.data)
        number = int.from_bytes(digest.digest())
        cut = partial(self._cut, pixels)
        return Patches(self.engine.logits, pixels, cut, number, rows * columns, columns)

    def _cut(self, pixels: NDArray[np.uint8]) -> tuple[Floats, NDArray[Any]]:
        size, side = self._patch, self._side
        rows, columns = (n // size for n in pixels.shape[:2])
        order = np.arange(rows * columns).reshape(-1, side, columns // side, side)
        row, column = np.divmod(order.swapaxes(1, 2).ravel(), columns)
        cut = pixels.reshape(rows, size, columns, size, 3)[row, :, column].transpose(0, 3, 1, 2)
        normal = (cut * np.float32(1 / 255) - self._mean) / self._spread
        places = np.column_stack([0 * row, row, column, 0 * row + rows, 0 * row + columns])
        given = np.hstack([normal.reshape(len(row), -1), places[:, 1:]], dtype=np.float32)
        return np.ascontiguousarray(given), places[:, :3]


class Sight:
    """What a model's sessions share."""

    def __init__(
        self, file: ModelFile, hooks: Hooks, engine: Engine, mmproj: Path | None, tokens: int
    ) -> None:
        self.file, self.tokens, self.context = file, tokens, engine.context
        self._hooks, self._engine = hooks, engine
        self.loaded = LoadedTower(mmproj, file, hooks, engine) if mmproj else None

    def tower(self, where: str) -> LoadedTower:
        if self.loaded is None:
            self._engine.scheduler.check_open()
            if not _image_width(self._engine) or not (path := sources.mmproj(self.file.path)):
                raise InputError(
                    f"{where} is an image, but {self.file.path.name} takes only text. If the "
                    "model has an mmproj file, give it as `mmproj` (--mmproj)"
                )
            with importing:
                self.loaded = self.loaded or LoadedTower(path, self.file, self._hooks, self._engine)
        return self.loaded


class PromptImages:
    """For one request, whose prompt may be written several times. Each image is decoded once.

    Until `resolve`, the tokens of the nth span have the id ~n.
    """

    def __init__(self, sight: Sight, tokenizer: Tokenizer) -> None:
        self._sight, self._tokenizer = sight, tokenizer
        self._numbers: dict[int, tuple[int, object]] = {}  # by the id of a source, which it keeps
        self._spans: list[Span] = []
        self._pixels = self._tokens = 0
        self.parts: list[list[str | list[int]]] = []
        self.marker = ""

    def add(self, where: str, source: object) -> int:
        """The image's place in `parts`."""
        if id(source) not in self._numbers:
            with importing:
                from nopal import images
            if len(self.parts) == MAX_IMAGES:
                raise InputError(f"{where} is one image too many; the limit is {MAX_IMAGES}")
            image = images.opened(source, where)
            self._pixels += image.width * image.height
            if self._pixels > MAX_TOTAL_PIXELS:
                raise InputError(f"the images up to {where} have over {MAX_TOTAL_PIXELS:,} pixels")
            self.parts.append(
                self._laid_out(self._sight.tower(where), images.decoded(image, where), where)
            )
            self._numbers[id(source)] = len(self.parts) - 1, source
        return self._numbers[id(source)][0]

    def resolve(self, ids: list[int]) -> tuple[list[int], Sequence[Span]]:
        if not self._spans or self._sight.loaded is None:
            return ids, ()
        token = self._tokenizer.token_id(self._sight.loaded.tower.token) or 0
        spans, at = [], 0
        for id, run in groupby(ids):
            end = at + len(list(run))
            if id < 0:
                span = self._spans[~id]
                starts = range(at, end, span.stop)
                spans += [span._replace(start=start, stop=start + span.stop) for start in starts]
            at = end
        return [token if id < 0 else id for id in ids], spans

    def _laid_out(self, loaded: LoadedTower, image: Image, where: str) -> list[str | list[int]]:
        self.marker, parts = loaded.tower.marker, list[str | list[int]]()
        try:
            for part in loaded.tower.layout(image, self._sight.tokens):
                parts += self._rows(loaded, part) if isinstance(part, Tile) else ["" + part]
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        except NopalError:
            raise
        except Exception as error:
            name = getattr(loaded.tower.layout, "__module__", None)
            raise PluginError(f"hook 'tower': the layout from {name} failed: {error!r}") from error
        if self._tokens > _CONTEXTS * self._sight.context:
            raise ContextError(self._tokens, self._sight.context)
        return parts

    def _rows(self, loaded: LoadedTower, tile: Tile) -> list[str | list[int]]:
        patches, parts = loaded.patches(np.asarray(tile.image)), list[str | list[int]]()
        count = patches.columns if tile.row_end else patches.count
        for first in range(0, patches.count, count):
            parts += [tile.row_end, [~len(self._spans)] * count]
            self._spans.append(Span(0, count, patches, first))
        self._tokens += patches.count
        return parts[1:]


def _image_width(engine: Engine) -> int:
    graph = values.ordered([engine.network.logits])
    return max((v.start + v.width for v in graph if isinstance(v, values.Given)), default=0)


def _channels(vision: Vision, key: str) -> Floats:
    found = np.asarray(vision.get(f"image_{key}", np.ndarray), np.float32)
    if found.shape != (3,) or not np.isfinite(found).all() or (key == "std" and not found.all()):
        raise ModelError(f"{vision.file.path}: image_{key} must be a number for each of 3 channels")
    return found[:, None, None]
