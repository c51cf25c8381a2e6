"""A sequence of tokens, with its pages and state, and what it may share through the prefix cache.

A page is found only by all of its tokens or, where the prompt ends in it, by all of the prompt. So
nobody learns another's prompt by guessing it a token at a time.
"""

import hashlib
import os
from bisect import bisect_left
from collections import abc, deque
from typing import Any, NamedTuple

from nopal.engine import spans as images
from nopal.engine.layout import PAGE, pages_for
from nopal.engine.lora import Lora
from nopal.engine.native import ffi
from nopal.engine.pages import Page, PagePool, Tokens
from nopal.engine.program import Program

_ALWAYS_LONG = 2**31 - 1
_STATE = -1  # its table

Table = list[Page | None]


class Scope(NamedTuple):
    """Sequences share pages only within one scope. A private one's are not kept."""

    salt: str | bytes | None = None
    private: bool = False

    @classmethod
    def of(cls, cache_salt: str | None = None, cache_prompt: bool = True) -> "Scope":
        return cls(cache_salt) if cache_prompt else cls(os.urandom(16), True)


def common(a: abc.Sequence[int], b: abc.Sequence[int]) -> int:
    """How many tokens the two start with. They are both lists, or both tuples."""
    end = min(len(a), len(b))
    start = next((i for i in range(0, end, PAGE) if a[i : i + PAGE] != b[i : i + PAGE]), end)
    return next((i for i in range(start, end) if a[i] != b[i]), end)


class Sequence:
    """The first `cached` of its `tokens` have been evaluated. Only the engine's thread changes it.

    `family` says whose pages it may use: those of the same program, scope, adapter and RoPE regime.
    """

    cached: int
    written: int  # how many have their keys and values: more, if the state had to stay behind
    tables: list[Table]
    state: Page | None
    drafts: list[int]  # guesses that follow the tokens in the current step
    _published: int
    _writable: int  # how many tokens its own pages have room for
    _state_shared: bool
    _c: Any

    def __init__(
        self, pool: PagePool, program: Program, lora: Lora | None, long_rope: bool, scope: Scope
    ) -> None:
        self.program, self.layout, self.lora, self.scope = program, program.layout, lora, scope
        self.tokens: list[int] = []
        self.spans: list[images.Span] = []
        self.prompt = 0  # how many of them its caller gave
        self.stops: set[int] = set()  # lengths at which to keep a snapshot of the state
        self.closed = False  # any thread may set this
        self._pool, self._long_rope, self._regime = pool, long_rope, 0
        self.forget()

    @property
    def length(self) -> int:
        """What picks the RoPE frequencies."""
        return _ALWAYS_LONG if self._long_rope else len(self.tokens)

    @property
    def pages(self) -> list[Page]:
        """All that it holds, the latest first."""
        blocks = [page for block in zip(*self.tables, strict=False) for page in block]
        held = [*blocks, *(page for _, page in self.snapshots), self.state, *self._spares]
        return list(dict.fromkeys(page for page in reversed(held) if page is not None))

    @property
    def draft_room(self) -> int:
        """How many tokens can follow before RoPE's frequencies change."""
        ahead = self.program.switches[self._regime :]
        return ahead[0] - self.length if ahead else _ALWAYS_LONG

    def forget(self) -> None:
        """Drop all that was computed. The tokens stay."""
        self.snapshots: deque[tuple[int, Page]] = deque(maxlen=2)
        self._spares: list[Page] = []  # for the state after a step, and before its drafts
        self._resume_at(0, [[] for _ in self.layout.windows], None)
        family = id(self.program), self.scope, self._regime, self.lora and self.lora.digest
        self.family = repr(family).encode()
        self._hashes = [self.family]  # of all that comes before each page

    def trim(self) -> bool:
        """Drop its snapshots, and any state that only drafts need. Return whether it had any."""
        needed = 1 + bool(self.drafts)
        found = bool(self.snapshots or self._spares[needed:])
        self.snapshots.clear()
        del self._spares[needed:]
        return found

    def clear(self) -> None:
        self.tokens, self.spans = [], []
        self.forget()
        self._pool.prune()

    def release(self) -> None:
        """Leave its pages to the prefix cache."""
        self.share()
        self._keep(self.pages)
        self.forget()

    def move_to(self, scope: Scope) -> None:
        """Share with others from now on. What has once been private stays so."""
        if scope != self.scope and not self.scope.private:
            self.share()
            self._keep(self.pages)
            self.scope = scope
            self.forget()

    def restore(self, cached: int, tables: list[Table], state: Page | None) -> None:
        """Take its tokens' cache from outside. It is private, so no file can change a reply."""
        self.move_to(Scope.of(cache_prompt=False))
        self._resume_at(cached, tables, state)

    def extend(self, ids: abc.Iterable[int]) -> None:
        self.tokens += ids
        switches = self.program.switches
        if switches and (regime := bisect_left(switches, self.length)) != self._regime:
            self.release()
            self._regime = regime
            self.forget()

    def shares(self, ids: list[int], spans: abc.Sequence[images.Span]) -> int:
        """How many tokens it has in common with a prompt."""
        if not (spans or self.spans):
            return common(self.tokens, ids)
        return common(images.marked(self.tokens[:], 0, self.spans), images.marked(ids[:], 0, spans))

    def become(self, ids: list[int], limit: int, spans: abc.Sequence[images.Span] = ()) -> None:
        """Hold this prompt instead, with at most `limit` of its tokens evaluated."""
        self.truncate(same := min(self.shares(ids, spans), limit))
        self.spans = list(spans)
        self.extend(ids[same:])
        self.prompt = len(ids)

    def truncate(self, length: int) -> None:
        """Shorten the tokens, and the cache to as much of them as can still be used."""
        if length < self.cached:
            self.share()
            self._keep(self.pages)
            kept = [each for each in self.snapshots if each[0] <= length]
            self.snapshots = deque(kept, maxlen=2)
            cached, state = (length, None) if self.state is None else [(0, None), *kept][-1]
            if not self._resume_at(cached, self.tables, state):
                self.forget()
        del self.tokens[length:], self._hashes[length // PAGE + 1 :]
        self.spans = [s._replace(stop=min(s.stop, length)) for s in self.spans if s.start < length]
        self.drafts, self.written = [], self.cached
        self.stops.clear()

    def reuse(self, limit: int) -> None:
        """Take pages from the prefix cache, if they cover more of the first `limit` tokens."""
        if limit <= self.cached or not (self.tables or self.layout.state_bytes):
            return
        tables = [table[: self.cached // PAGE] for table in self.tables]
        ends = []  # of what all tables have of each page, with the tables' pages for it
        for block in range(self.cached // PAGE, pages_for(limit)):
            tokens, parent = self._block(block, len(self.tokens)), self._hash(block)
            found = [self._pool.find((parent, n), tokens) for n in range(len(tables))]
            counts = [common(offered, tokens) for _, offered in found]
            if count := min(counts, default=len(tokens)):
                ends.append((min(limit, block * PAGE + count), [page for page, _ in found]))
            for table, (page, _), count in zip(tables, found, counts, strict=True):
                table.append(page if count == PAGE else None)
            if any(not w and not t[-1] for w, t in zip(self.layout.windows, tables, strict=True)):
                break
        parted = ends[-1][0] // PAGE * PAGE if ends and tables else 0
        self.publish()
        for end, pages in reversed(ends):
            block, state = (end - 1) // PAGE, None
            if self.layout.state_bytes:
                state, tokens = self._pool.find(
                    (self._hash(block), _STATE), self._block(block, end)
                )
                end = block * PAGE + len(tokens) if state else 0
            found_tables = ([*t[:block], page] for t, page in zip(tables, pages, strict=True))
            if end > self.cached and self._resume_at(end, list(found_tables), state):
                break
        if self.layout.state_bytes and parted > self.cached:
            self.stops.add(parted)  # two prompts part here, so a third may well do so too

    def grow(self, count: int, drafts: int = 0) -> None:
        """Make ready to evaluate `count` more tokens, and then drafts."""
        if (end := self.cached + count + drafts) <= self._writable and not self.layout.state_bytes:
            return
        purpose, pool = f"growing the KV cache to {end} tokens", self._pool
        self._c = self._c if end <= self._writable else None
        for table, size in zip(self.tables, self.layout.page_bytes, strict=True):
            if self.cached % PAGE and not self._writable:  # copy on write
                table[self.cached // PAGE] = pool.copy(table[self.cached // PAGE], purpose)
            while len(table) < pages_for(end):
                table.append(pool.new(size, purpose))
        self._writable = pages_for(end) * PAGE
        if self.layout.state_bytes:
            self.state = self.state or pool.new(self.layout.state_bytes, purpose)
            while len(self._spares) < 1 + bool(drafts):
                self._spares.append(pool.new(self.layout.state_bytes, purpose))

    def fill(self, segment: Any) -> None:
        """Set its fields of an np_segment, which hold until it next changes."""
        if self._c is None:
            rows = [[p.memory if p else ffi.NULL for p in table] for table in self.tables]
            tables = [ffi.new("uint8_t *[]", row) for row in rows]
            self._c = ffi.new("uint8_t **[]", tables), tables
        segment.position, segment.length, segment.tables = self.cached, self.length, self._c[0]
        segment.adapter = self.lora.table if self.lora else ffi.NULL
        segment.lag, segment.tokens = sum([span.lag for span in self.spans]), ffi.NULL
        if self.spans and self.cached < self.spans[-1].stop:
            tokens = images.described(self.spans, self.cached, self.cached + segment.count)
            segment.tokens = self._described = ffi.from_buffer("np_token[]", tokens)
        if self.state:
            segment.state, segment.next_state = self.state.memory, self._spares[0].memory
            segment.sure_state = self._spares[1].memory if self.drafts else ffi.NULL
            segment.sure = segment.count - len(self.drafts)

    def accept(self, count: int) -> None:
        """After a step with drafts, of which this many were right."""
        drafts, self.drafts, sure = self.drafts, [], len(self.tokens) - self.cached
        self.tokens += drafts[:count]
        # A state cannot be cut back, so the next step starts from the one before the drafts.
        if self.state is not None and count < len(drafts):
            self._spares.reverse()
            count = 0
        self.advance(sure + count)
        self.written = len(self.tokens)

    def advance(self, count: int) -> None:
        """After a step that evaluated this many of its tokens."""
        if self.state is not None:
            self._spares += [] if self._state_shared else [self.state]
            self.state, self._state_shared = self._spares.pop(0), False
        self.written = self.cached = self.cached + count
        if self.cached // PAGE > self._published // PAGE or self.cached == self.prompt:
            self.publish()
            for number, table in enumerate(self.tables):
                # One page behind a window stays, so that a short cut needs nothing computed again.
                behind = self.layout.first_page(number, self.cached) - 1
                while behind > 0 and (old := table[(behind := behind - 1)]):
                    self._keep([old], recent=False)
                    table[behind] = self._c = None
        if self.cached in self.stops:
            self.stops.discard(self.cached)
            self.share()

    def publish(self) -> None:
        for block in range(self._published // PAGE, pages_for(self.cached)):
            tokens = self._block(block, self.cached)
            known = max(1, self.prompt - block * PAGE)
            for length in {n for n in (PAGE, known) if n <= len(tokens)}:
                for number, table in enumerate(self.tables):
                    if page := table[block]:
                        parent = self._hash(block), number
                        self._pool.publish(page, parent, tokens[:length], tokens)
        self._published = self.cached

    def share(self) -> None:
        """Publish, and keep a snapshot of the state as it is now."""
        self.publish()
        if self.state is not None and self.cached and not self._state_shared:
            self._state_shared = True
            self.snapshots.append((self.cached, self.state))
            if self.cached % PAGE == 0 or self.cached >= self.prompt:
                tokens = self._block(block := (self.cached - 1) // PAGE, self.cached)
                self._pool.publish(self.state, (self._hash(block), _STATE), tokens, tokens)
                self._keep([self.state])

    def _resume_at(self, cached: int, tables: list[Table], state: Page | None) -> bool:
        """Go on from pages that others may read, unless one that the next token needs is gone."""
        end = pages_for(cached)
        if not all(all(t[self.layout.first_page(n, cached) : end]) for n, t in enumerate(tables)):
            return False
        self.tables, self.state, self.drafts = [table[:end] for table in tables], state, []
        self.cached = self.written = self._published = cached
        self._writable, self._state_shared, self._c = 0, state is not None, None
        return True

    def _keep(self, pages: list[Page], recent: bool = True) -> None:
        self._pool.keep(() if self.scope.private else pages, recent=recent)

    def _block(self, block: int, end: int) -> Tokens:
        ids = self.tokens[block * PAGE : min(end, (block + 1) * PAGE)]
        return tuple(images.marked(ids, block * PAGE, self.spans))

    def _hash(self, block: int) -> bytes:
        while (known := len(self._hashes)) <= block:
            tokens = repr(self._block(known - 1, known * PAGE)).encode()
            self._hashes.append(hashlib.blake2b(self._hashes[-1] + tokens, digest_size=16).digest())
        return self._hashes[block]
