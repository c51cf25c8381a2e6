"""Give the reference the file's rounded weights, so that quantization is not taken for a fault.

Matrices are paired by their contents, not their names. So this needs no `convert` hook, and hides
no mistake: one that is misnamed still rounds its true source, and one with no source is reported.
"""

import re
from collections.abc import Mapping
from math import prod

import numpy as np

from nopal.convert.plan import EMBEDDING, OUTPUT, adjacent_order
from nopal.files import ModelFile, Tensor
from nopal.graph.values import Floats

_ROWS = 1024  # compared at a time
_SKETCH = 256  # columns that are enough to tell rows apart


def share_rounding(file: ModelFile, matrices: Mapping[str, Floats], head_size: int) -> list[str]:
    """Overwrite the reference's matrices. Return the file's matrices that match none of them.

    The reference's embedding and head have their GGUF names, and the rest their own.
    """
    strangers = []
    for name, tensor in file.tensors.items():
        if len(tensor.shape) == 1 or tensor.shape[-1] == 1 or name.endswith("norm.weight"):
            continue
        if name == OUTPUT or (name == EMBEDDING and OUTPUT in file.tensors):
            sources = [matrices[name]]
        else:
            sources = [m for key, m in matrices.items() if _layer(key) == _layer(name)]
        limit = _rounding_limit(tensor)
        if len(tensor.shape) == 2:
            flat = [m for m in sources if m.ndim == 2]
            found = [_adopt_any(tensor.array(), flat, head_size, limit)]
            if not found[0] and _layer(name) is None:  # the checkpoint may keep it in a layer
                flat = [m for key, m in matrices.items() if m.ndim == 2 and _layer(key)]
                found = [_adopt_any(tensor.array(), flat, head_size, limit)]
        else:
            stacks = [m for m in sources if m.ndim == 3 and len(m) == tensor.shape[0]]
            count = tensor.shape[0]  # or of heads, whose rows the checkpoint has in one matrix
            tall = [m for m in sources if m.ndim == 2 and len(m) % count == 0 and len(m) > count]
            by_head = [m.reshape(count, -1, m.shape[1]) for m in tall]
            found = [
                any(
                    _adopt_any(tensor.rows(i, i + 1).array()[0], [m[i] for m in some], 1, limit)
                    for some in (stacks, by_head)
                )
                for i in range(count)
            ]
        if not all(found):
            strangers.append(name)
    return strangers


def _adopt_any(ours: Floats, sources: list[Floats], head_size: int, limit: float) -> bool:
    """Every source is tried, since ours may join several."""
    if sum(_adopt(ours, theirs, head_size, limit) for theirs in sources):
        return True
    pairs = [
        (a, b) for m in sources for a, b in ((ours, m), (ours.T, m), (ours, m.T), (ours.T, m.T))
    ]
    return sum(_adopt_reordered(a, b, limit) for a, b in pairs) > 0


def _layer(name: str) -> str | None:
    found = re.search(r"\.(\d+)\.", name)
    return found[1] if found else None


def _rounding_limit(tensor: Tensor) -> float:
    """Rounding to b bits a weight leaves a relative error of about 2 * 2 ** -b."""
    bits = 8 * tensor.nbytes / prod(tensor.shape)
    return float(np.clip(6 * 2**-bits, 0.005, 0.7))


def _adopt(ours: Floats, theirs: Floats, head_size: int, limit: float) -> bool:
    """Copy the rows that the two share, if ours are a rounding of theirs."""
    if ours.shape[1] != theirs.shape[1]:
        return False
    if len(ours) < len(theirs):  # one side fuses several matrices, or pads its vocabulary
        theirs = theirs[_start(ours, theirs) :][: len(ours)]
    elif len(ours) > len(theirs):
        ours = ours[_start(theirs, ours) :][: len(theirs)]
    orders = [np.arange(len(ours))]
    if head_size % 2 == 0 and len(ours) % head_size == 0:
        orders.append(adjacent_order(len(ours), head_size))
    for order in orders:
        error = size = 0.0
        for at in range(0, len(ours), _ROWS):
            rows = theirs[order[at : at + _ROWS]]
            error += float(np.square(ours[at : at + _ROWS] - rows).sum())
            size += float(np.square(rows).sum())
        if error <= limit**2 * size:
            theirs[order] = ours
            return True
    return False


def _start(part: Floats, whole: Floats) -> int:
    """Where the part would be. Its first row tells, since no reordering of a head moves that."""
    firsts = whole[: len(whole) - len(part) + 1]
    return int(np.argmin(np.einsum("ij,ij->i", firsts, firsts) - 2 * (firsts @ part[0])))


def _adopt_reordered(ours: Floats, theirs: Floats, limit: float) -> bool:
    """As `_adopt`, with the rows in any order: conversion may regroup or interleave them."""
    if ours.shape[1] != theirs.shape[1]:
        return False
    few, many = (ours, theirs) if len(ours) <= len(theirs) else (theirs, ours)
    sketch, places = many[:, :_SKETCH], []
    sizes = np.einsum("ij,ij->i", sketch, sketch)
    for at in range(0, len(few), _ROWS):
        rows = few[at : at + _ROWS]
        places.append(np.argmin(sizes - 2 * (rows[:, :_SKETCH] @ sketch.T), axis=1))
        if np.square(rows - many[places[-1]]).sum() > limit**2 * np.square(rows).sum():
            return False
    if few is ours:
        theirs[np.concatenate(places)] = ours
    else:
        theirs[:] = ours[np.concatenate(places)]
    return True
