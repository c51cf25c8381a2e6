"""Worker threads, which the models of a process share."""

from threading import Lock
from typing import Any

from nopal.engine.native import lib
from nopal.errors import OutOfMemoryError


class Workers:
    """`with` gives the pool to one thread at a time, in turn, and starts it if need be."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.reset()

    def reset(self) -> None:
        """Forget the threads, as the child of a fork must."""
        self.users: set[object] = set()
        self._pool: Any = None
        self._next, self._held = Lock(), Lock()

    def __enter__(self) -> Any:
        with self._next:  # so that a holder cannot take it again past one who waits
            self._held.acquire()
        self._pool = self._pool or lib.np_pool_create(self.threads)
        if not self._pool:
            self._held.release()
            raise OutOfMemoryError(f"the system refused to start {self.threads} threads")
        return self._pool

    def __exit__(self, *_: object) -> None:
        self._held.release()

    def leave(self, user: object = None) -> None:
        """The threads end with their last user."""
        self.users.discard(user)
        if not self.users:
            with self._held:
                if self._pool:
                    lib.np_pool_destroy(self._pool)
                self._pool = None


def shared(threads: int) -> Workers:
    """A model with one thread has no workers to share, and so waits for no other model."""
    return Workers(1) if threads == 1 else _shared.setdefault(threads, Workers(threads))


_shared: dict[int, Workers] = {}
