"""The time and memory that one rendering of a chat template may use."""

import sys
import time
from collections.abc import ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

SECONDS = 2.0  # of this thread's CPU time, so that a busy machine refuses nothing
SECONDS_PER_MESSAGE = 0.001
MAX_BYTES = 128 << 20  # of all the values that it makes, freed or not
BYTES_PER_MESSAGE = 4096
MAX_VALUE_CHARS = 16 << 20  # of one value, written out
MAX_INTEGER_BITS = 64
MAX_CALL_DEPTH = 64

_CONTAINERS = (list, tuple, dict, ItemsView, KeysView, ValuesView)
T = TypeVar("T")


class LimitError(Exception):
    pass


class Budget:
    def __init__(self, messages: int) -> None:
        self.depth = 0
        self._seconds = SECONDS + SECONDS_PER_MESSAGE * messages
        self._deadline = time.thread_time() + self._seconds
        self._ticks = 0
        self._bytes = self._allowance = MAX_BYTES + BYTES_PER_MESSAGE * messages
        self._sizes: dict[int, tuple[object, int]] = {}  # holds each object, so ids stay unique

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % 8 == 0 and time.thread_time() > self._deadline:
            raise LimitError(f"it ran for more than {self._seconds:.0f} seconds")

    def expect(self, size: int) -> None:
        """Refuse an operation that could take this many bytes, before it runs."""
        if size > self._bytes:
            raise LimitError(f"it needs more than {self._allowance >> 20} MB")

    def charge(self, value: T) -> T:
        """Count a value that the template has just made."""
        self.tick()
        if isinstance(value, str):
            self._spend(sys.getsizeof(value))
        elif isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise LimitError(f"it made a number of more than {MAX_INTEGER_BITS} bits")
        self.size(value)
        return value

    def size(self, value: Any) -> int:
        """About how long the value is when written out, where shared parts count each time."""
        if isinstance(value, str):
            size = len(value) + 4
        elif isinstance(value, range):
            size = 8 * len(value)
        elif id(value) in self._sizes:
            return self._sizes[id(value)][1]
        elif isinstance(value, _CONTAINERS):
            size = self._container_size(value)
        else:
            size = 24
        if size > MAX_VALUE_CHARS:
            raise LimitError(f"it made a value of more than {MAX_VALUE_CHARS} characters")
        return size

    def _container_size(self, value: Any) -> int:
        self._spend(sys.getsizeof(value) + 200)
        size = 4
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            self.tick()
            if isinstance(item, str):
                self._spend(sys.getsizeof(item))
            if (size := size + self.size(item)) > MAX_VALUE_CHARS:
                break
        self._sizes[id(value)] = value, size
        return size

    def _spend(self, size: int) -> None:
        self.expect(size)
        self._bytes -= size


budget: ContextVar[Budget] = ContextVar("budget")
