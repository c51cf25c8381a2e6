"""A network, loaded and ready to run."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nopal.checks import whole
from nopal.engine.machine import default_threads
from nopal.engine.native import chosen_isa, kernel_sets, lib
from nopal.engine.program import KV_TYPES, Program
from nopal.engine.runner import Runner
from nopal.engine.sequence import Limits, Sequence
from nopal.engine.weights import Weights, packed_bytes
from nopal.errors import InputError, NopalWarning
from nopal.graph import values
from nopal.graph.config import MAX_CONTEXT
from nopal.graph.values import Floats, Value
from nopal.hooks.network import Network

MAX_THREADS = 1024


class Engine:
    """Safe to share between threads and across a fork. A sequence holds all that changes."""

    def __init__(
        self,
        network: Network,
        *,
        threads: int | None = None,
        context: int | None = None,
        kv_type: str = "f16",
        long_rope: bool = False,
    ) -> None:
        trained = network.config.context
        self.threads = whole(
            "threads", default_threads() if threads is None else threads, 1, MAX_THREADS
        )
        self.context = whole("context", trained if context is None else context, 1, MAX_CONTEXT)
        if not isinstance(kv_type, str) or kv_type.lower() not in KV_TYPES:
            raise InputError(f"kv_type must be {' or '.join(KV_TYPES)}, not {kv_type!r}")
        if not isinstance(long_rope, bool):
            raise InputError(f"long_rope must be True or False, not {long_rope!r}")
        if self.context > trained:
            message = f"the context is {self.context}, but the model was trained for {trained}"
            warnings.warn(message, NopalWarning, stacklevel=2)
        self.isa = chosen_isa()
        self.kv_type = kv_type.lower()
        self._limits = Limits(network.config.vocab, self.context, long_rope)
        graph = values.ordered([network.logits, *network.stages.values()])
        self._runner = Runner(Weights(graph, self.threads), self.threads)
        self._logits = self._last = self._compile([network.logits])

    @property
    def closed(self) -> bool:
        return self._runner.closed

    def close(self) -> None:
        self._runner.close()

    def sequence(self) -> Sequence:
        return Sequence(self._runner, self._logits, self._limits)

    def evaluate(
        self,
        outputs: Iterable[Value],
        ids: Iterable[int],
        cancel: threading.Event | None = None,
        *,
        finite: bool = True,
    ) -> list[Floats]:
        """Every token's row of any of the network's values. `finite=False` lets NaN through."""
        program, wanted = self._last, list(outputs)
        if not wanted:
            return []
        if program.outputs != wanted:
            program = self._last = self._compile(wanted)
        return Sequence(self._runner, program, self._limits).outputs(ids, True, cancel, finite)

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Fill a dict, when the block ends, with the seconds that sequences spent in each stage."""
        program, totals = self._logits, defaultdict[str, float](float)
        seconds = program.time_stages()
        before = list(seconds)
        yield totals
        for stage, start, end in zip(program.stages, before, seconds, strict=True):
            totals[stage.describe()] += end - start

    def decode_bytes(self, position: int) -> int:
        """What one token at this position reads: each matrix, and the keys and values it sees."""
        total = 0
        for stage in self._logits.stages:
            total += sum(packed_bytes(matrix.weight) for matrix in stage.matrices)
            if isinstance(op := stage.op, values.Attend):
                page = lib.np_cache_bytes(KV_TYPES[self.kv_type], op.kv_heads, op.head_size)
                total += page * min(position + 1, op.window or MAX_CONTEXT) // lib.NP_PAGE
        return total

    def _compile(self, outputs: list[Value]) -> Program:
        self._runner.check(None)
        return Program(outputs, self._runner.weights, kernel_sets()[self.isa], self.kv_type)
