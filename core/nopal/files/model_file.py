"""A model on disk: one GGUF file, or the shards of a split one."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar, overload

import numpy as np

from nopal.errors import ModelError, OutOfMemoryError
from nopal.files.header import Totals, read_header
from nopal.files.shard import Shard
from nopal.files.tensor import Tensor

MAX_SHARDS = 256
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_REQUIRED: Any = object()
T = TypeVar("T")
D = TypeVar("D")


class ModelFile:
    """The metadata and tensors of a GGUF model.

    In `metadata`, an array of numbers is a read-only numpy array and any other array is a tuple.
    `overrides` replace or add metadata values.
    """

    def __init__(
        self, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.path = Path(path)
        self._shards: list[Shard] = []
        try:
            self.metadata: Mapping[str, Any]
            self.metadata, tensors = self._read(self.path, Totals())
            if self.get("split.count", int, 1) > 1:
                tensors = self._read_split()
            self.metadata = MappingProxyType({**self.metadata, **(overrides or {})})
        except BaseException as error:
            self.close()
            if type(error) is MemoryError:
                raise OutOfMemoryError(f"out of memory while reading {self.path}") from None
            raise
        self.tensors: Mapping[str, Tensor] = MappingProxyType(tensors)

    @property
    def paths(self) -> list[Path]:
        """The file, or each of its shards."""
        return list(dict.fromkeys(shard.path for shard in self._shards))

    @property
    def architecture(self) -> str:
        """What the file says it is, which is not always the plugin that runs it."""
        return self.get("general.architecture", str)

    @overload
    def get(self, key: str, kind: type[T]) -> T: ...
    @overload
    def get(self, key: str, kind: type[T], default: D) -> T | D: ...
    def get(self, key: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """Return a metadata value, checked to be an int, float, bool, str, tuple or np.ndarray.

        `{arch}` in the key stands for the file's architecture. A tuple is one of strings.
        """
        if "{arch}" in key:
            key = key.replace("{arch}", self.architecture)
        if key not in self.metadata:
            if default is _REQUIRED:
                raise ModelError(f"{self.path} lacks the metadata key {key}")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind is tuple and value and type(value[0]) is not str):
            wanted = {tuple: "an array of strings", np.ndarray: "an array of numbers"}
            raise ModelError(
                f"{self.path}: {key} should be {wanted.get(kind, kind.__name__)}, "
                f"not {type(value).__name__}"
            )
        if kind is float and not math.isfinite(value):
            raise ModelError(f"{self.path}: {key} is {value}")
        return value

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, path: Path, totals: Totals) -> tuple[dict[str, Any], dict[str, Tensor]]:
        self._shards.append(Shard.open(path))
        return read_header(self._shards[-1], totals)

    def _read_split(self) -> dict[str, Tensor]:
        """Read every shard, starting from the first whichever one was named."""
        count = self.get("split.count", int)
        name = _SHARD_NAME.fullmatch(self.path.name)
        if count > MAX_SHARDS:
            raise ModelError(f"{self.path} declares {count} shards; the limit is {MAX_SHARDS}")
        if name is None or int(name["count"]) != count:
            raise ModelError(
                f"{self.path} is one of {count} shards, which must be named like "
                f"NAME-00001-of-{count:05}.gguf"
            )
        self.close()
        self.metadata, totals = {}, Totals()  # the named shard is read again in its turn
        tensors: dict[str, Tensor] = {}
        for number in range(count):
            path = self.path.with_name(f"{name['stem']}-{number + 1:05}-of-{count:05}.gguf")
            if not path.exists():
                raise ModelError(f"shard {number + 1} of {count} is missing: {path}")
            metadata, found = self._read(path, totals)
            place = metadata.get("split.no")
            if type(place) is not int or place != number:
                raise ModelError(f"{path} is not shard {number + 1} of a split model")
            if twice := tensors.keys() & found.keys():
                raise ModelError(f"{path} repeats the tensor {min(twice)!r} of another shard")
            tensors |= found
            if number == 0:
                self.path, self.metadata = path, metadata
        declared = self.get("split.tensors.count", int, len(tensors))
        if declared != len(tensors):
            raise ModelError(f"{self.path} declares {declared} tensors; found {len(tensors)}")
        return tensors
