"""Progress on stderr: bars on a terminal, and one line for each task anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nopal.cli.terminal import printable
from nopal.sizes import size_text

if TYPE_CHECKING:
    import rich.progress

    from nopal.sources import Progress


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Yield a `progress` for `nopal.sources`. Nothing is drawn or imported until it is called."""
    display = _Display()
    try:
        yield display.show
    finally:
        display.finish()


@contextmanager
def counting(label: str, done: int, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call as each of the remaining items is finished."""
    if not sys.stderr.isatty():
        print(f"{label} ({total - done} to do)", file=sys.stderr, flush=True)
        yield lambda: None
        return
    bar = _start_bar(label, total, done, in_bytes=False)
    try:
        yield lambda: bar.advance(bar.task_ids[0])
    finally:
        bar.stop()


class _Display:
    """One task at a time. Its bar ends with it, so whatever is printed next has the terminal."""

    def __init__(self) -> None:
        self.label: str | None = None
        self.bar: rich.progress.Progress | None = None

    def show(self, label: str, done: int, total: int) -> None:
        if label != self.label:
            self.finish()
            self.label = label
            if not sys.stderr.isatty():
                print(f"{printable(label)} ({size_text(total)})", file=sys.stderr, flush=True)
        if self.bar is None and done < total and sys.stderr.isatty():
            self.bar = _start_bar(printable(label), total, done, in_bytes=True)
        if self.bar is not None:
            self.bar.update(self.bar.task_ids[0], completed=done, total=total)
            if done >= total:
                self.finish()

    def finish(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None


def _start_bar(label: str, total: int, done: int, *, in_bytes: bool) -> rich.progress.Progress:
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(label, total=total, completed=done)
    bar.start()
    return bar
