"""A sequence's cache as bytes, and back."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from nopal.engine.engine import Engine
from nopal.engine.layout import PAGE, CacheLayout, pages_for
from nopal.engine.memory import as_array
from nopal.engine.native import ffi, lib
from nopal.engine.pages import Page
from nopal.engine.program import Program
from nopal.engine.sequence import Sequence
from nopal.engine.spans import Span
from nopal.graph import values
from nopal.graph.rope import Rope

# Raise this with any change to a page's or a state's layout, or to a bit that the kernels compute.
ARITHMETIC = 1


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    spans: list[Span]
    cached: int
    pages: list[Page]  # in the order of `_places`, and then the state


def key(engine: Engine, sequence: Sequence) -> str:
    """Stands for all that a cache's bits depend on, besides its tokens."""
    whole = values.ordered([*sequence.program.outputs, *sequence.program.also])
    graph = [value for value in whole if not isinstance(value, values.Given)]
    numbers = {value: number for number, value in enumerate(graph)}
    for value in whole:  # for text, these change nothing
        if isinstance(value, values.Given):
            numbers[value] = numbers[value.inputs[0]]
    adapter = sequence.lora and sequence.lora.digest
    checksum = engine.scheduler.call(engine.weights.checksum)  # not while it is freed
    how = ARITHMETIC, engine.isa, engine.kv_type, engine.long_rope, adapter, checksum
    digest = hashlib.sha256(repr(how).encode())
    for value in graph:
        settings = [getattr(value, field.name) for field in fields(value) if field.repr]
        plain = [each for each in settings if isinstance(each, int | float | str | Rope)]
        plain = plain if not isinstance(value, values.Custom) else [value.width, value.origin]
        arrays = value.constants if isinstance(value, values.Custom) else settings
        data = b"".join(each.tobytes() for each in arrays if isinstance(each, np.ndarray))
        sources = [numbers[source] for source in value.needs]
        digest.update(repr((value.describe(), plain, sources)).encode() + data)
    return digest.hexdigest()


def take(sequence: Sequence) -> Snapshot:
    """On the engine's thread. Once shared, what the pages hold for these tokens cannot change."""
    sequence.share()
    pages = [sequence.tables[t][block] for t, block in _places(sequence.layout, sequence.cached)]
    pages += [sequence.state] if sequence.cached else []
    held = [page for page in pages if page]
    return Snapshot(sequence.tokens[:], sequence.spans[:], sequence.cached, held)


def contents(engine: Engine, snapshot: Snapshot, program: Program) -> Iterator[memoryview]:
    """Each page's bytes, without what other sequences have written after its tokens."""
    places = _places(program.layout, snapshot.cached)
    for number, page in enumerate(snapshot.pages):
        data = engine.scheduler.call(as_array(page.memory, page.size).copy)
        if number < len(places):
            table, block = places[number]
            filled = min(PAGE, snapshot.cached - block * PAGE)
            lib.np_erase(program.c, table, ffi.from_buffer("uint8_t[]", data), filled)
        yield data.data


def restore(engine: Engine, sequence: Sequence, cached: Any, parts: Iterator[bytes]) -> None:
    """Raises ValueError if the parts are not those of the sequence's first `cached` tokens."""
    if type(cached) is not int or not 0 <= cached <= len(sequence.tokens):
        raise ValueError("it has more tokens in its cache than in all")
    layout, scheduler = sequence.layout, engine.scheduler

    purpose = f"loading a session of {cached} tokens"
    sizes = [layout.page_bytes[table] for table, _ in _places(layout, cached)]
    # The largest part is counted twice, since it is read before it is copied.
    need = sum(sizes) + max([*sizes, layout.state_bytes]) + layout.state_bytes if cached else 0
    scheduler.call(partial(scheduler.pool.reserve, need, purpose))

    def read(size: int) -> Page:
        if len(data := next(parts, b"")) != size:
            raise ValueError("its cache does not fit the model")
        return scheduler.call(partial(page_of, data))

    def page_of(data: bytes) -> Page:
        page = scheduler.pool.new(len(data), purpose)
        ffi.memmove(page.memory, data, len(data))
        return page

    tables: list[list[Page | None]] = [[None] * pages_for(cached) for _ in layout.windows]
    for table, block in _places(layout, cached):
        tables[table][block] = read(layout.page_bytes[table])
    state = read(layout.state_bytes) if cached and layout.state_bytes else None
    scheduler.call(partial(sequence.restore, cached, tables, state))


def _places(layout: CacheLayout, cached: int) -> list[tuple[int, int]]:
    """The table and the number of each page that later tokens will read."""
    return [
        (table, block)
        for table in range(len(layout.windows))
        for block in range(layout.first_page(table, cached), pages_for(cached))
    ]
