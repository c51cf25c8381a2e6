"""A model's worker threads."""

import os
from collections.abc import Callable
from typing import Any

from nopal.engine.native import ffi, lib
from nopal.errors import OutOfMemoryError


class Workers:
    """Worker threads, started on first use, and again in the child after a fork."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._process = 0
        self._handle: Any = None

    def handle(self) -> Any:
        if self._process != (process := os.getpid()):
            created = lib.np_pool_create(self.threads)
            if not created:
                raise OutOfMemoryError(f"the system refused to start {self.threads} threads")

            def destroy(pool: Any, getpid: Callable[[], int] = os.getpid) -> None:
                if getpid() == process:  # a child has no threads to join
                    lib.np_pool_destroy(pool)

            self._handle, self._process = ffi.gc(created, destroy), process
        return self._handle

    def close(self) -> None:
        if self._handle is not None:
            ffi.release(self._handle)
        self._handle, self._process = None, 0
