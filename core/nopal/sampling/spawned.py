"""The processes that match grammars, where there is no fork.

Each indexes the vocabulary for itself, so it is kept for later grammars. A thread watches its time
and memory while an answer is awaited.
"""

import pickle
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import psutil

from nopal.sampling import matcher
from nopal.sampling.matchers import check_installed, failure

MAX_SPARE = 4


class _Worker:
    def __init__(self, vocabulary: tuple[list[bytes], list[int]]) -> None:
        command, pipe = [sys.executable, "-P", matcher.__file__], subprocess.PIPE
        self._popen = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert self._popen.stdin and self._popen.stdout
        self._stream = matcher.Pickles(self._popen.stdout, self._popen.stdin)
        self._waiting = threading.Event()
        self.whole = True  # no message has been cut short
        weakref.finalize(self, _end, self._popen, self._waiting)
        self.send((list(map(str, sys.path)), *vocabulary))
        if isinstance(answer := self.recv(), str):
            raise failure(answer)
        self._process = psutil.Process(answer)  # in a venv, it is a child of the one started
        self._limits = [self._seconds() + matcher.MAX_SECONDS]
        most = self._process.memory_info().rss + matcher.MAX_BYTES
        watched = self._process, self._waiting, self._limits, most
        threading.Thread(None, _watch, "nopal-grammar", watched, daemon=True).start()

    def send(self, message: object) -> None:
        self.whole = False
        self._stream.send(message)
        self.whole = True

    def recv(self) -> Any:
        self.whole = False
        self._waiting.set()
        try:
            answer = self._stream.recv()
        except pickle.UnpicklingError as error:
            raise EOFError from error
        finally:
            self._waiting.clear()
        self.whole = True
        return answer

    def allow(self, seconds: float) -> None:
        with suppress(psutil.Error):
            self._limits[0] = min(self._limits[0] + seconds, self._seconds() + matcher.MAX_SECONDS)

    def _seconds(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))


def _watch(process: Any, waiting: threading.Event, limits: list[float], most: int) -> None:
    with suppress(psutil.Error):
        while waiting.wait() and sum(process.cpu_times()[:2]) <= limits[0]:
            if process.memory_info().rss > most:
                break
            time.sleep(0.01)
        process.kill()


def _end(popen: "subprocess.Popen[bytes]", waiting: threading.Event) -> None:
    popen.kill()
    with suppress(OSError, ValueError):
        popen.communicate()
    waiting.set()


class Lease:
    """One grammar's use of a worker, which goes back when this is dropped."""

    def __init__(self, worker: _Worker, spare: list[_Worker]) -> None:
        self._worker, self.recv = worker, worker.recv
        weakref.finalize(self, spare.append, worker)

    def send(self, message: Any) -> None:
        if isinstance(message, tuple) and isinstance(message[0], list):
            self._worker.allow(matcher.SECONDS_A_TOKEN * len(message[0]))
        self._worker.send(message)


class Spawned:
    def __init__(self, tokens: list[bytes], ends: list[int]) -> None:
        check_installed()
        self._vocabulary, self._spare = (tokens, ends), list[_Worker]()

    def connect(self) -> Lease:
        del self._spare[:-MAX_SPARE]
        while self._spare:
            with suppress(IndexError, OSError, EOFError):
                if (worker := self._spare.pop()).whole:
                    worker.send(None)
                    while worker.recv() is not None:
                        pass
                    worker.allow(matcher.MAX_SECONDS)
                    return Lease(worker, self._spare)
        try:
            return Lease(_Worker(self._vocabulary), self._spare)
        except (OSError, EOFError, psutil.Error) as error:
            raise failure(repr(error)) from error
