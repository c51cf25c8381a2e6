"""A network, loaded and ready to run."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nopal.checks import whole
from nopal.engine import memory, system
from nopal.engine.job import Evaluation
from nopal.engine.layout import KV_TYPES
from nopal.engine.lora import Lora
from nopal.engine.native import chosen_isa, kernel_sets
from nopal.engine.pages import PagePool
from nopal.engine.planner import CHUNK
from nopal.engine.program import Program
from nopal.engine.scheduler import Scheduler
from nopal.engine.sequence import Scope, Sequence
from nopal.engine.threads import shared
from nopal.engine.weights import Weights, packed_bytes
from nopal.errors import InputError, NopalWarning, OutOfMemoryError
from nopal.graph import values
from nopal.graph.config import MAX_CONTEXT
from nopal.graph.values import Floats, Value
from nopal.hooks.drafting import Drafting
from nopal.hooks.network import Network

MAX_THREADS = 1024
PREFIX_CACHE = 1 << 30  # the default, unless that is over a quarter of the free memory


class Engine:
    """Safe to share between threads and across a fork. Its callers have checked their ids.

    A draft model or a tower is given its target's `scheduler`, to share its thread and its pages.
    `meanwhile` is called with the context, while other threads read the weights.
    """

    def __init__(
        self,
        network: Network,
        *,
        threads: int | None = None,
        context: int | None = None,
        kv_type: str = "f16",
        long_rope: bool = False,
        prefix_cache: int | None = None,
        scheduler: Scheduler | None = None,
        meanwhile: Callable[[int], object] = lambda context: None,
    ) -> None:
        trained = network.config.context
        self.threads = whole(
            "threads", system.default_threads() if threads is None else threads, 1, MAX_THREADS
        )
        longest = trained if network.encoder else MAX_CONTEXT  # its positions are a table
        self.context = whole("context", trained if context is None else context, 1, longest)
        if not isinstance(kv_type, str) or kv_type.lower() not in KV_TYPES:
            raise InputError(f"kv_type must be {' or '.join(KV_TYPES)}, not {kv_type!r}")
        if not isinstance(long_rope, bool):
            raise InputError(f"long_rope must be True or False, not {long_rope!r}")
        if prefix_cache is not None:
            prefix_cache = whole("prefix_cache", prefix_cache, 0, 1 << 62)
        if self.context > trained:
            message = f"the context is {self.context}, but the model was trained for {trained}"
            warnings.warn(message, NopalWarning, stacklevel=2)
        self.network = network
        self.isa = chosen_isa()
        self.kv_type = kv_type.lower()
        self.long_rope = long_rope
        graph = network.graph
        self.weights = Weights(graph)
        with self.weights.reading(self.threads):
            head = network.draft_head
            also = [network.hidden, *head.stores.values()] if head else []
            self.logits = self._other = self._compile([network.logits], also=also)
            self.guess = head and self._compile_guess(head)
            meanwhile(self.context)
        if prefix_cache is None:
            prefix_cache = min(PREFIX_CACHE, (memory.available() or PREFIX_CACHE * 4) // 4)
        self.scheduler = scheduler or Scheduler(PagePool(prefix_cache), shared(self.threads))
        self.scheduler.on_close.append(self.weights.close)
        if not scheduler and any(isinstance(v, values.Linear) and v.chosen for v in graph):
            self.scheduler.planner.chunk = 2 * CHUNK  # each expert sees only some of the tokens

    def close(self) -> None:
        self.scheduler.close()

    def sequence(
        self,
        lora: Lora | None = None,
        outputs: Iterable[Value] | None = None,
        scope: Scope | None = None,
    ) -> Sequence:
        """One for the logits; or for other values of the network, and then by default private."""
        self.scheduler.check_open()
        program = self.logits
        if outputs is not None and (wanted := list(outputs)) != program.outputs:
            program = self._other
            program = self._other = program if program.outputs == wanted else self._compile(wanted)
        scope = scope or Scope.of(cache_prompt=outputs is None)
        return Sequence(self.scheduler.pool, program, lora, self.long_rope, scope)

    def evaluation(
        self,
        sequence: Sequence,
        ids: list[int],
        wanted: int,
        receive: Callable[[int, list[Floats]], None],
        cancel: threading.Event | None = None,
        **flags: bool,
    ) -> Evaluation:
        return Evaluation(
            sequence, ids, wanted, receive, context=self.context, cancel=cancel, **flags
        )

    def evaluate(
        self,
        sequence: Sequence,
        ids: list[int],
        *,
        all_rows: bool = False,
        cancel: threading.Event | None = None,
        finite: bool = True,
    ) -> list[Floats]:
        """Append tokens, and return each output's last row or all. A failure appends none."""
        rows = len(ids) if all_rows else 1
        results = _arrays(rows, [value.width for value in sequence.program.outputs])

        def receive(first: int, found: list[Floats]) -> None:
            for result, some in zip(results, found, strict=True):
                result[first : first + len(some)] = some

        flags = {"lasting": True, "finite": finite}
        self.scheduler.run([self.evaluation(sequence, ids, rows, receive, cancel, **flags)])
        return results

    def decode_bytes(self, position: int) -> int:
        """What one token at this position reads: its matrices, keys, values and state."""
        total = self.logits.layout.bytes_read(position)
        for stage in self.logits.stages:
            for matrix in stage.matrices:
                size = packed_bytes(matrix.weight)
                total += size // matrix.weight.shape[0] * matrix.chosen if matrix.chosen else size
        return total

    def _compile(self, outputs: list[Value], **options: Any) -> Program:
        return Program(outputs, self.weights, kernel_sets()[self.isa], self.kv_type, **options)

    def _compile_guess(self, head: Drafting) -> Program:
        """A draft head's program, which works in the pages of the model's own."""
        layout = copy.copy(self.logits.layout)
        layout.offsets = layout.offsets | {a: layout.offsets[s] for a, s in head.stores.items()}
        known = set(values.ordered([self.network.logits]))
        return self._compile([head.logits, head.state], layout=layout, known=known)


def _arrays(rows: int, widths: list[int]) -> list[Floats]:
    memory.require(4 * rows * sum(widths), f"returning results for {rows} tokens")
    try:
        return [np.empty((rows, width), np.float32) for width in widths]
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot hold results for {rows} tokens: {error}") from None
