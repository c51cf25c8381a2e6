"""One line for each request. It holds nothing that a client wrote, not even an unknown path."""

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

import nopal

RECORD = "nopal.record"  # its key in an ASGI scope
BACKLOG = 4096  # lines


@dataclass
class Record:
    route: str = "- -"
    status: int | None = None
    answered: bool = False  # whether the client stayed to the end
    model: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    started: float = field(default_factory=perf_counter)

    @property
    def seconds(self) -> float:
        return perf_counter() - self.started

    def add(self, stats: nopal.Stats, *, first: bool) -> None:
        """Count a choice. Only the first to a prompt counts that prompt."""
        if first:
            self.prompt_tokens += stats.prompt_tokens
            self.cached_tokens += stats.cached_tokens
        self.generated_tokens += stats.generated_tokens
        self.prefill_seconds = max(self.prefill_seconds, stats.prefill_seconds)
        self.decode_seconds = max(self.decode_seconds, stats.decode_seconds)

    def __str__(self) -> str:
        words = [time.strftime("%Y-%m-%dT%H:%M:%S"), self.route]
        words.append(str(self.status if self.answered else 499))  # nginx's, for a client that left
        if self.model is not None:
            words += [f"model={self.model}", f"prompt={self.prompt_tokens}"]
            words += [f"cached={self.cached_tokens}", f"generated={self.generated_tokens}"]
        times = {
            "load": self.load_seconds,
            "prefill": self.prefill_seconds,
            "decode": self.decode_seconds,
            "total": self.seconds,
        }
        return " ".join(words + [f"{name}={took:.3f}s" for name, took in times.items() if took])


def to_stderr() -> Callable[[str], None]:
    """A writer that never blocks: if nothing reads the pipe, lines are dropped."""
    lines: queue.Queue[str] = queue.Queue(BACKLOG)

    def drain() -> None:
        with suppress(OSError):
            while True:  # not through sys.stderr, whose lock a daemon must not hold at exit
                os.write(2, f"{lines.get()}\n".encode(errors="backslashreplace"))

    def write(line: str) -> None:
        with suppress(queue.Full):
            lines.put_nowait(line)

    threading.Thread(target=drain, name="nopal-log", daemon=True).start()
    return write
