"""Write a GGUF whose tensor types are chosen as the tensors go by."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter
from gguf import GGMLQuantizationType as Type
from gguf.gguf_writer import TensorInfo, WriterState
from numpy.typing import NDArray

from nopal.convert.mixes import FINER
from nopal.convert.quality import Energy, Quality
from nopal.convert.quantize import SEARCHED, column_importance, encode
from nopal.errors import ModelError

_Encoded = tuple[int, NDArray[Any], Energy]  # how many values, their stored form, and its error
_ARRAY_TYPES = {
    "uint8": GGUFValueType.UINT8,
    "int8": GGUFValueType.INT8,
    "uint16": GGUFValueType.UINT16,
    "int16": GGUFValueType.INT16,
    "uint32": GGUFValueType.UINT32,
    "float32": GGUFValueType.FLOAT32,
}


@dataclass(frozen=True)
class Pending:
    """A tensor to write. `chunks` gives its rows in order, again at each call.

    They are float32 values, or bytes that are in `type` already.
    """

    name: str
    shape: tuple[int, ...]
    type: Type
    chunks: Callable[[], Iterable[NDArray[Any]]]


def write_gguf(
    file: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Sequence[Pending],
    snr_floor: float,
    advance: Callable[[int], None],
    threads: int,
) -> list[Quality]:
    """`advance` is told how many values each step has written, or taken back.

    The table of tensors has the same length whatever their types, so it is written again once
    they are known. The magic number goes in last, so no reader accepts an unfinished file.
    """
    writer = GGUFWriter(None, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            _add_value(writer, key, value)
    table = writer.tensors[0]
    table.update({tensor.name: TensorInfo(tensor.shape, tensor.type, 0) for tensor in tensors})
    writer.fout, writer.state = [file], WriterState.EMPTY  # type: ignore[list-item]
    writer.write_header_to_file()
    _stamp(file, bytes(4))
    try:
        writer.write_kv_data_to_file()
    except UnicodeEncodeError as error:
        raise ModelError(f"the tokenizer's text {error.object!r:.60} is not Unicode") from None
    table_at = file.tell()
    writer.write_ti_data_to_file()
    found = []
    with ThreadPoolExecutor(threads, "nopal-convert") as pool:
        for tensor in tensors:
            writer.write_padding(file, file.tell())
            start, kind = file.tell(), tensor.type
            while True:
                quality = Quality(tensor.name, kind.name, raised=kind != tensor.type)
                for count, data, energy in _encoded(tensor, kind, pool, threads):
                    file.write(data.data)
                    quality.add(count, energy)
                    advance(count)
                if quality.snr >= snr_floor or kind == Type.F32:
                    break
                kind = FINER[kind]
                file.seek(start)
                advance(-prod(tensor.shape))
            found.append(quality)
            table[tensor.name] = TensorInfo(tensor.shape, kind, file.tell() - start)
    writer.write_padding(file, file.tell())
    file.seek(table_at)
    writer.state = WriterState.KV_DATA
    writer.write_ti_data_to_file()
    _stamp(file, b"GGUF")
    return found


def _stamp(file: BinaryIO, magic: bytes) -> None:
    at = file.tell()
    file.seek(0)
    file.write(magic)
    file.seek(at)
    file.flush()


def _encoded(
    tensor: Pending, kind: Type, pool: ThreadPoolExecutor, threads: int
) -> Iterator[_Encoded]:
    """The chunks in order. Reading runs ahead of the threads by only enough to keep them busy."""
    # A table of tokens is not multiplied by anything, and each expert has columns of its own.
    linear = len(tensor.shape) == 2 and tensor.name.startswith("blk.")
    importance = column_importance(tensor.chunks()) if linear and kind in SEARCHED else None

    def work(chunk: NDArray[Any]) -> _Encoded:
        if chunk.dtype == np.uint8:
            block_values, block_bytes = GGML_QUANT_SIZES[kind]
            return chunk.size // block_bytes * block_values, np.ascontiguousarray(chunk), Energy()
        if not np.isfinite(chunk).all():
            raise ModelError(f"the weights for {tensor.name} hold NaN or infinite values")
        return chunk.size, *encode(chunk, kind, importance)

    running: deque[Future[_Encoded]] = deque()
    for chunk in tensor.chunks():
        running.append(pool.submit(work, chunk))
        if len(running) > 2 * threads:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def _add_value(writer: GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray) and value.size and value.dtype.name in _ARRAY_TYPES:
        values = value.reshape(-1).tolist()
        writer.add_key_value(key, values, GGUFValueType.ARRAY, _ARRAY_TYPES[value.dtype.name])
        return
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    items = value if isinstance(value, list | tuple) else [value]
    kinds = set(map(type, items))
    if kinds == {int} and min(items) >= -(1 << 31) and max(items) < 1 << 63:
        small = GGUFValueType.INT32 if items is value or value < 0 else GGUFValueType.UINT32
        kind = small if max(items) < 1 << 31 else GGUFValueType.INT64
    elif kinds in ({float}, {int, float}) and not any(abs(item) > 3e38 for item in items):
        kind = GGUFValueType.FLOAT32
    elif kinds in ({str}, {bool}):
        kind = GGUFValueType.get_type(items[0])
    elif not items:
        return  # the format's writer has no empty arrays, and readers take an absent one as empty
    else:
        raise ModelError(f"GGUF cannot store {value!r:.60} as {key}")
    if items is value:
        writer.add_key_value(key, value, GGUFValueType.ARRAY, kind)
    else:
        writer.add_key_value(key, value, kind)
