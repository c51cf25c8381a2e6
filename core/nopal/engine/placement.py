"""Which of a model's matrices are held in memory, and which stay in its file."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from math import inf, prod

from nopal.engine import memory, system
from nopal.engine.native import lib
from nopal.errors import ModelError
from nopal.files import Tensor
from nopal.files.header import MAX_EXTENT
from nopal.files.shard import Shard
from nopal.files.types import F16
from nopal.graph import values

SMALL_MODEL = 32 << 20  # is read whole, before the load returns
LARGE_TABLE = 1 << 30  # stays in the file, however much memory there is
_SPARE = 1 << 30  # or an eighth of the room, if that is less: what a model that fits leaves free
_SHARE = 0.75  # of the room, for one that does not. The rest is for KV caches and the page cache


class Use(IntEnum):
    """How much of a tensor a token reads, and so its claim on memory."""

    WHOLE = 0
    EXPERTS = 1
    ROWS = 2


@dataclass(frozen=True)
class Placement:
    held: list[Tensor]  # in the order in which to read them
    experts: list[Tensor]  # stacks whose most used matrices share `spare` bytes
    spare: int
    from_disk: int  # bytes of multiplied matrices for which there is no room


def kernel_type(tensor: Tensor) -> int:
    """The type that a matrix is held in: its own, or F16 if that has no kernel."""
    has_kernel = lib.np_panel_bytes(tensor.type, tensor.shape[-1])
    return int(tensor.type if has_kernel else F16)


def panel_bytes(tensor: Tensor) -> int:
    return int(lib.np_panel_bytes(kernel_type(tensor), tensor.shape[-1]))


def panel_count(tensor: Tensor) -> int:
    """In a stack, each matrix starts a panel."""
    return int(prod(tensor.shape[:-2]) * -(-tensor.shape[-2] // lib.NP_PANEL))


def packed_bytes(tensor: Tensor) -> int:
    return panel_count(tensor) * panel_bytes(tensor)


def is_in_file(tensor: Tensor) -> bool:
    """Whether C can pack it from the file's own bytes."""
    return isinstance(tensor._shard, Shard) and kernel_type(tensor) == tensor.type


def uses_of(graph: Iterable[values.Value]) -> dict[Tensor, Use]:
    uses: dict[Tensor, Use] = {}
    for value in graph:
        for tensor in value.matrices:
            use = Use.ROWS
            if isinstance(value, values.Linear):
                use = Use.EXPERTS if 0 < value.chosen < tensor.shape[0] else Use.WHOLE
                if tensor.shape[-2] > MAX_EXTENT:
                    raise ModelError(
                        f"{tensor.name} has {tensor.shape[-2]} rows; the limit is {MAX_EXTENT}"
                    )
            uses[tensor] = min(use, uses.get(tensor, use))
    return uses


def is_large_table(tensor: Tensor, use: Use) -> bool:
    return use is Use.ROWS and is_in_file(tensor) and tensor.nbytes > LARGE_TABLE


def wanted_bytes(uses: dict[Tensor, Use]) -> int:
    """What the matrices take when there is room."""
    return sum(packed_bytes(t) for t, use in uses.items() if not is_large_table(t, use))


def room() -> float:
    limits = memory.available(), system.allocatable_memory()
    return min((limit for limit in limits if limit is not None), default=inf)


def place(uses: dict[Tensor, Use], free: float) -> Placement:
    by_claim = sorted((t for t in uses if not is_large_table(t, uses[t])), key=uses.__getitem__)
    multiplied = [t for t in by_claim if uses[t] is not Use.ROWS or not is_in_file(t)]
    for tensors in by_claim, multiplied:
        size = sum(map(packed_bytes, tensors))
        if size <= max(SMALL_MODEL, free - _SPARE, free * 7 / 8):
            return Placement(tensors, [], 0, 0)
    held = [t for t in multiplied if not is_in_file(t)]
    left = int(free * _SHARE) - sum(map(packed_bytes, held))
    for tensor in multiplied:
        if is_in_file(tensor) and uses[tensor] is Use.WHOLE and packed_bytes(tensor) <= left:
            held.append(tensor)
            left -= packed_bytes(tensor)
    experts = [t for t in multiplied if is_in_file(t) and uses[t] is Use.EXPERTS]
    spare = max(0, left) if experts else 0
    return Placement(held, experts, spare, size - sum(map(packed_bytes, held)) - spare)
