"""The checks that ops make of their values and tensors."""

from nopal.checks import whole
from nopal.errors import InputError, ModelError
from nopal.files import Tensor
from nopal.graph import values
from nopal.graph.config import MAX_HEAD_SIZE, MAX_HEADS, MAX_WIDTH
from nopal.graph.values import Value


def value(x: object) -> Value:
    if not isinstance(x, Value):
        raise InputError(f"expected a graph value, not {type(x).__name__}")
    return x


def tensor(found: object) -> Tensor:
    if not isinstance(found, Tensor):
        raise InputError(f"expected a Tensor from layer.tensor(), not {type(found).__name__}")
    return found


def matrix(weight: Tensor, *, stacked: bool = False) -> tuple[int, ...]:
    if len(tensor(weight).shape) != 2 + stacked or max(weight.shape) > MAX_WIDTH:
        kind = "a stack of matrices" if stacked else "a matrix"
        raise ModelError(
            f"the tensor {weight.name} has shape {weight.shape}; expected {kind} of at most "
            f"{MAX_WIDTH} rows and columns"
        )
    return weight.shape


def expect(found: Tensor | None, shape: tuple[int, ...]) -> None:
    if found is not None and tensor(found).shape != shape:
        raise ModelError(f"the tensor {found.name} has shape {found.shape}; expected {shape}")


def width_of(x: Value) -> str:
    """The width, with the tensor that it most likely came from."""
    source = x
    while source.inputs and not source.matrices:
        source = source.inputs[0]
    return f"{x.width} (from {source.matrices[0].name})" if source.matrices else str(x.width)


def same_width(what: str, a: Value, b: Value) -> int:
    if value(a).width != value(b).width:
        raise ModelError(f"{what} differ in width: {width_of(a)} and {width_of(b)}")
    return a.width


def heads(x: Value, head_size: int) -> int:
    count, rest = divmod(value(x).width, whole("head_size", head_size, 1, MAX_HEAD_SIZE))
    if rest or count > MAX_HEADS:
        raise ModelError(f"a width of {width_of(x)} is not 1 to {MAX_HEADS} heads of {head_size}")
    return count


def runs(x: Value, size: int) -> int:
    """How many runs of `size` columns x has."""
    count, rest = divmod(value(x).width, whole("the size of a run", size, 1, MAX_WIDTH))
    if rest:
        raise ModelError(f"a width of {width_of(x)} does not divide into runs of {size}")
    return count


def parts(x: Value, count: int, what: str) -> int:
    """How wide each is, if x is `count` equal parts."""
    size, rest = divmod(value(x).width, whole(what, count, 1, MAX_WIDTH))
    if rest:
        raise ModelError(f"a width of {width_of(x)} is not {count} {what}")
    return size


def among(indices: Value) -> int:
    """How many scores the indices were chosen from."""
    if not isinstance(indices, values.TopK):
        raise InputError(f"indices must be a result of top_k, not {indices!r}")
    return indices.inputs[0].width


def choice(indices: Value, count: int, what: str) -> int:
    """How many indices there are. They come from top_k, so none is out of range."""
    if among(indices) != count:
        raise ModelError(f"top_k chose among {width_of(indices.inputs[0])}, but {what} {count}")
    return indices.width
