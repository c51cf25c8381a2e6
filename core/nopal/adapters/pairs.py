"""An adapter's low-rank pairs, and how they are fitted to the tensors of a base model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nopal.convert.names import EMBEDDING, OUTPUT
from nopal.errors import ModelError

Shapes = Mapping[str, tuple[int, ...]]

# Tensors that some files hold as one, row after row. The parts after the first are equally tall.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@dataclass(frozen=True, eq=False)
class Pair:
    """Adds `b @ a` to a matrix. `a` is (rank, columns), and `b` is (rows, rank), scale included."""

    a: NDArray[np.float32]
    b: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Adapter:
    """`pairs` is by the name of the base's tensor, and `files` are those that were read."""

    path: Path
    pairs: dict[str, Pair]
    files: tuple[Path, ...]


def fitted(pairs: Mapping[str, Pair], shapes: Shapes, path: Path, base: Path) -> dict[str, Pair]:
    """The same changes, fused or split as the base's tensors are, and checked against them."""
    if not pairs:
        raise ModelError(f"{path} adapts no tensor of a language model")
    pieces: dict[str, list[tuple[int, Pair]]] = {}
    for name, pair in pairs.items():
        if not (np.isfinite(pair.a).all() and np.isfinite(pair.b).all()):
            raise ModelError(f"{path}: the weights for {name} hold NaN or infinite values")
        if name == EMBEDDING or (name == OUTPUT and OUTPUT not in shapes):
            raise ModelError(
                f"{path} adapts {name}, the table of tokens in {base}, which is not supported; "
                "merge it with PEFT and convert the result"
            )
        if len(shapes.get(name, ())) > 2:
            raise ModelError(f"{path} adapts {name}, a stack of experts, which is not supported")
        places = list(_places(name, pair, shapes))
        if not places and name not in shapes:
            raise ModelError(f"{path} is for another base model: {base} has no {name} of its size")
        if not places:
            raise ModelError(
                f"{path} is for another base model: it takes {name} to have the shape "
                f"{(len(pair.b), pair.a.shape[1])}, and in {base} that is {shapes[name]}"
            )
        for home, row, piece in places:
            pieces.setdefault(home, []).append((row, piece))
    return {name: _joined(found, shapes[name][0]) for name, found in pieces.items()}


def _places(name: str, pair: Pair, shapes: Shapes) -> Iterator[tuple[str, int, Pair]]:
    """Each tensor of the base that the pair changes, from which row, and by what."""
    rows, columns = len(pair.b), pair.a.shape[1]
    if name in shapes:
        if shapes[name] == (rows, columns):
            yield name, 0, pair
        return
    layer, _, role = name.removesuffix(".weight").rpartition(".")
    parts = [f"{layer}.{part}.weight" for part in _FUSED.get(role, ())]
    if parts and all(shapes.get(part, ())[1:] == (columns,) for part in parts):
        ends = np.cumsum([shapes[part][0] for part in parts])
        if ends[-1] == rows:
            for part, b in zip(parts, np.split(pair.b, ends[:-1]), strict=True):
                yield part, 0, Pair(pair.a, b)
    for fused, roles in _FUSED.items():
        home = f"{layer}.{fused}.weight"
        if role in roles and shapes.get(home, ())[1:] == (columns,):
            place, total = roles.index(role), shapes[home][0]
            if rows * (len(roles) - 1 if place else 1) < total:
                yield home, total - rows * (len(roles) - place) if place else 0, pair


def _joined(pieces: list[tuple[int, Pair]], rows: int) -> Pair:
    """One pair whose rank is the sum of theirs."""
    talls = [np.pad(pair.b, ((row, rows - row - len(pair.b)), (0, 0))) for row, pair in pieces]
    a, b = np.concatenate([pair.a for _, pair in pieces]), np.concatenate(talls, axis=1)
    return Pair(np.ascontiguousarray(a, np.float32), np.ascontiguousarray(b, np.float32))
