"""Write a GGUF whose tensor types are chosen as the tensors go by."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter, quants
from gguf import GGMLQuantizationType as Type
from gguf.gguf_writer import TensorInfo, WriterState
from numpy.typing import NDArray

from nopal.convert.quality import Quality
from nopal.errors import ModelError

_FINER = {Type.Q4_0: Type.Q8_0, Type.Q8_0: Type.F16, Type.F16: Type.F32, Type.BF16: Type.F32}


@dataclass(frozen=True)
class Pending:
    """A tensor to write. `chunks` gives its rows in order, again at each call."""

    name: str
    shape: tuple[int, ...]
    type: Type
    chunks: Callable[[], Iterable[NDArray[np.float32]]]


def write_gguf(
    file: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Sequence[Pending],
    snr_floor: float,
    advance: Callable[[int], None],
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
    for tensor in tensors:
        writer.write_padding(file, file.tell())
        start = file.tell()
        found.append(_write_above_floor(file, tensor, snr_floor, advance))
        table[tensor.name] = TensorInfo(tensor.shape, Type[found[-1].type], file.tell() - start)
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


def _write_above_floor(
    file: BinaryIO, tensor: Pending, snr_floor: float, advance: Callable[[int], None]
) -> Quality:
    start = file.tell()
    first = kind = Type.F16 if tensor.shape[-1] % GGML_QUANT_SIZES[tensor.type][0] else tensor.type
    while True:
        quality = Quality(tensor.name, kind.name, raised=kind != first)
        for chunk in tensor.chunks():
            if not np.isfinite(chunk).all():
                raise ModelError(f"the weights for {tensor.name} hold NaN or infinite values")
            row = np.ascontiguousarray(chunk).reshape(1, -1)  # gguf is quickest on one long row
            with np.errstate(all="ignore"):
                data = quants.quantize(row, kind)
                quality.add(row, quants.dequantize(data, kind))
            file.write(data.tobytes())
            advance(chunk.size)
        if quality.snr >= snr_floor or kind == Type.F32:
            return quality
        kind = _FINER[kind]
        file.seek(start)
        advance(-quality.count)


def _add_value(writer: GGUFWriter, key: str, value: Any) -> None:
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
