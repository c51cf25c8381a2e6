"""A sequence of tokens, and the pages and state that go with it. Only the driver changes one."""

import hashlib
import os
from array import array
from bisect import bisect_left
from collections import abc, deque
from typing import Any, NamedTuple
from weakref import ref

from nopal.engine.layout import PAGE, pages_for
from nopal.engine.lora import Lora
from nopal.engine.native import ffi
from nopal.engine.pages import Page, PagePool
from nopal.engine.program import Program

WORTH_SHARING = 8  # tokens that repay waiting a step, or cutting one short for a snapshot
_ALWAYS_LONG = 2**31 - 1
_STATE = -1  # its table


def common(a: abc.Sequence[int], b: abc.Sequence[int]) -> int:
    """How many tokens the two start with. They are both lists, or both tuples."""
    end = min(len(a), len(b))
    start = next((i for i in range(0, end, PAGE) if a[i : i + PAGE] != b[i : i + PAGE]), end)
    return next((i for i in range(start, end) if a[i] != b[i]), end)


class _Match(NamedTuple):
    length: int
    tables: list[list[Page | None]]
    state: Page | None


class Sequence:
    """The first `cached` of its `tokens` have been evaluated. `family` says whose pages it may
    use: those of sequences with the same program and adapter, and in the same RoPE regime."""

    def __init__(
        self, pool: PagePool, program: Program, lora: Lora | None, long_rope: bool, shared: bool
    ) -> None:
        self.program = program
        self.layout = program.layout
        self.lora = lora
        self.tokens: list[int] = []
        self.stops: set[int] = set()  # lengths at which to keep a snapshot of the state
        self.borrowed = False  # whether some of its pages came from the pool
        self.closed = False  # any thread may set this
        self._pool = pool
        self._long_rope = long_rope
        self._salt = b"" if shared else os.urandom(16)
        self._regime = 0
        self.forget()

    @property
    def family(self) -> bytes:
        return self._hashes[0]

    @property
    def length(self) -> int:
        """What picks the RoPE frequencies."""
        return _ALWAYS_LONG if self._long_rope else len(self.tokens)

    @property
    def pages(self) -> list[Page]:
        """All that it holds, the latest first."""
        blocks = [page for block in zip(*self.tables, strict=False) for page in block]
        held = [*blocks, *self._snapshots, self.state, self.next_state]
        return list(dict.fromkeys(page for page in reversed(held) if page is not None))

    @property
    def nbytes(self) -> int:
        return sum(page.size for page in self.pages)

    @property
    def draft_room(self) -> float:
        """How many tokens can follow before RoPE's frequencies change."""
        switches = self.program.switches
        return (
            switches[self._regime] - self.length if self._regime < len(switches) else _ALWAYS_LONG
        )

    def forget(self) -> None:
        """Drop all that was computed. The tokens stay."""
        self.cached = self._published = 0
        self.tables: list[list[Page | None]] = [[] for _ in self.layout.windows]
        self.state: Page | None = None
        self.next_state: Page | None = None
        self._snapshots: deque[Page] = deque(maxlen=2)
        self._c: Any = None
        family = repr((self._salt, self._regime, self.lora and self.lora.digest))
        self._hashes = [family.encode()]  # of all that comes before each page

    def clear(self) -> None:
        self.forget()
        self.tokens = []
        self.stops.clear()

    def restore(
        self, tokens: list[int], cached: int, tables: list[list[Page | None]], state: Page | None
    ) -> None:
        """Take a cache from outside. It is not shared, so no file can change another's reply."""
        self._salt = os.urandom(16)
        self.forget()
        self.extend(tokens)
        self.tables, self.state, self.cached = tables, state, cached
        self.share()

    def isolate(self) -> None:
        """Start again, sharing nothing, since some page may be spoilt."""
        for page in self.pages:
            self._pool.withdraw(page)
        self._salt, self.borrowed = os.urandom(16), False
        self.forget()

    def extend(self, ids: abc.Iterable[int]) -> None:
        self.tokens += ids
        if (regime := bisect_left(self.program.switches, self.length)) != self._regime:
            self.release()
            self._regime = regime
            self.forget()

    def become(self, ids: list[int], limit: int) -> None:
        """Hold these tokens instead, with at most `limit` of them evaluated."""
        same = min(common(self.tokens, ids), limit)
        held = self._cut(same)
        self.extend(ids[same:])
        self.reuse(limit)
        self._pool.keep(held)

    def truncate(self, length: int) -> None:
        held = self._cut(length)
        if held:
            self.reuse(length)
        self._pool.keep(held)

    def reuse(self, limit: int) -> None:
        """Take pages from the pool, if they cover more of the first `limit` tokens than its own."""
        if limit <= self.cached or not (self.tables or self.layout.state_bytes):
            return
        self.publish()
        if (match := self._match(limit)).length > self.cached:
            self.cached = self._published = 0  # so that an interrupt here leaves no false claim
            self.tables, self.state, self._c, self.borrowed = match.tables, match.state, None, True
            self.cached = self._published = match.length

    def step_size(self, most: int) -> int:
        """How many tokens to evaluate next, so as to end at the next stop."""
        ends = (stop for stop in self.stops if stop > self.cached)
        return min(most, min(ends, default=len(self.tokens)) - self.cached)

    def grow(self, count: int) -> None:
        """Make ready to evaluate `count` more tokens, and drop the pages behind each window."""
        end = self.cached + count
        purpose = f"growing the KV cache to {end} tokens"
        last, filled = divmod(self.cached, PAGE)
        for number, (table, size) in enumerate(
            zip(self.tables, self.layout.page_bytes, strict=True)
        ):
            # One more page stays, so that a short cut needs nothing evaluated again.
            behind = self.layout.first_page(number, self.cached) - 1
            while behind > 0 and (old := table[(behind := behind - 1)]) is not None:
                self._pool.keep([old], recent=False)
                table[behind] = old = self._c = None
            if last < len(table) and (page := table[last]) and not self._may_write(page, filled):
                table[last], self._c = self._own(size, purpose, page), None
            while len(table) < pages_for(end):
                self._c = None
                table.append(self._own(size, purpose))
        if self.layout.state_bytes:
            self.state = self.state or self._pool.new(self.layout.state_bytes, purpose)
            self.next_state = self.next_state or self._pool.new(self.layout.state_bytes, purpose)

    def segment(self) -> dict[str, Any]:
        """Its fields of an np_segment, which hold until it next changes."""
        if self._c is None:
            rows = [[p.memory if p else ffi.NULL for p in table] for table in self.tables]
            tables = [ffi.new("uint8_t *[]", row) for row in rows]
            self._c = tables, ffi.new("uint8_t **[]", tables)
        fields = {"position": self.cached, "length": self.length, "tables": self._c[1]}
        if self.state and self.next_state:
            fields |= {"state": self.state.memory, "next_state": self.next_state.memory}
        return fields | {"adapter": self.lora.table} if self.lora else fields

    def advance(self, count: int, drafts: list[int], accepted: int) -> None:
        """After a step of `count` of its tokens and then the drafts, of which some were right."""
        self.tokens += drafts[:accepted]
        if self.state is not None:
            if accepted < len(drafts):
                return  # a state cannot be cut back, so the next step starts from the old one
            spare = None if self.state.tokens else self.state
            self.state, self.next_state = self.next_state, spare
        self.cached += count + accepted
        if count > 1 or self.cached // PAGE > self._published // PAGE:
            self.publish()
        if self.cached in self.stops:
            self.stops.discard(self.cached)
            self.snapshot()

    def publish(self) -> None:
        for block in range(self._published // PAGE, pages_for(self.cached)):
            tokens = tuple(self.tokens[block * PAGE : min(self.cached, (block + 1) * PAGE)])
            for number, table in enumerate(self.tables):
                if (page := table[block]) and len(tokens) > len(page.tokens):
                    self._pool.publish(page, (self._hash(block), number), tokens)
        self._published = self.cached

    def snapshot(self) -> None:
        """Let others start from the state as it is now."""
        if self.state is not None and self.cached and not self.state.tokens:
            block = (self.cached - 1) // PAGE
            tokens = tuple(self.tokens[block * PAGE : self.cached])
            self._pool.publish(self.state, (self._hash(block), _STATE), tokens)
            self._snapshots.append(self.state)
            self._pool.keep(() if self._salt else [self.state])

    def drop_snapshots(self) -> bool:
        had_any = bool(self._snapshots)
        self._snapshots.clear()
        return had_any

    def share(self) -> None:
        self.publish()
        self.snapshot()

    def release(self) -> None:
        """Leave its pages to the pool."""
        held = self._give_up()
        self._pool.keep(() if self._salt else held)

    def _give_up(self) -> list[Page]:
        self.share()
        held = self.pages
        self.forget()
        for page in held:
            self._pool.bring_forward(page)  # a twin may have taken its place, and then been freed
            if page.writer is not None and page.writer() is self:
                page.writer = None
        return held

    def _cut(self, length: int) -> list[Page]:
        """Shorten the tokens. If that is into what is cached, return the pages to look through."""
        snapshots = self._snapshots
        held = self._give_up() if length < self.cached else []
        del self.tokens[length:], self._hashes[length // PAGE + 1 :]
        self._snapshots = snapshots
        self.stops.clear()
        return held

    def _may_write(self, page: Page, filled: int) -> bool:
        writer = page.writer and page.writer()
        if len(page.tokens) > filled or (writer is not None and writer is not self):
            return False
        page.writer = ref(self)
        return True

    def _own(self, size: int, purpose: str, original: Page | None = None) -> Page:
        page = self._pool.new(size, purpose)
        page.writer = ref(self)
        if original is not None:
            ffi.memmove(page.memory, original.memory, size)
        return page

    def _hash(self, block: int) -> bytes:
        while (known := len(self._hashes)) <= block:
            tokens = array("i", self.tokens[(known - 1) * PAGE : known * PAGE]).tobytes()
            self._hashes.append(hashlib.blake2b(self._hashes[-1] + tokens, digest_size=16).digest())
        return self._hashes[block]

    def _match(self, limit: int) -> _Match:
        """The longest start of the tokens for which every table, and the state, is in the pool."""
        best, seen = _Match(0, [], None), 0
        tables: list[list[Page | None]] = [[] for _ in self.tables]
        whole_from = [0] * len(tables)  # the page from which each table has no gap
        for block in range(pages_for(limit)):
            start, before = block * PAGE, self._hash(block)
            tokens = tuple(self.tokens[start : min(limit, start + PAGE)])
            covered = []
            for number, table in enumerate(tables):
                pages = self._pool.find((before, number), tokens)
                page = max(pages, key=lambda p: common(p.tokens, tokens), default=None)
                table.append(page)
                covered.append(common(page.tokens, tokens) if page else 0)
            count, state = min(covered, default=len(tokens)), None
            if self.layout.state_bytes:
                seen = start + count if count and tables else seen
                found = self._pool.find((before, _STATE), tokens[:count]) if count else []
                usable = (p for p in found if p.tokens == tokens[: min(count, len(p.tokens))])
                state = max(usable, key=lambda p: len(p.tokens), default=None)
                count = len(state.tokens) if state else 0
            firsts = [self.layout.first_page(n, start + count) for n in range(len(tables))]
            if count and all(a <= b for a, b in zip(whole_from, firsts, strict=True)):
                best = _Match(start + count, tables, state)
            whole_from = [
                f if n == PAGE else block + 1 for f, n in zip(whole_from, covered, strict=True)
            ]
            if any(f and not w for f, w in zip(whole_from, self.layout.windows, strict=True)):
                break
        if seen >= max(best.length, self.cached) + WORTH_SHARING:
            self.stops.add(seen)  # two prompts part here, so a third may well do so too
        end, kept = pages_for(best.length), []
        for number, table in enumerate(tables):
            first = self.layout.first_page(number, best.length)
            kept.append([None] * first + table[first:end])
        return best._replace(tables=kept)
