"""The models that are in memory: loaded on first use, and unloaded to make room or on request."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import nopal
from nopal.engine.placement import room
from nopal.server import cards
from nopal.sources import companions

HEADROOM, SPARE = 1.15, 256 << 20  # a factor and some bytes on a model's weights, for its caches
PATIENCE = 60.0  # the seconds that a load waits for another model to stop answering


@dataclass(eq=False)
class Slot:
    """A model that is served, with its adapters. Only a `Pool` changes it."""

    name: str
    path: Path
    options: Mapping[str, Any] = field(default_factory=dict)  # for `nopal.load`
    adapters: Mapping[str, Path] = field(default_factory=dict)
    aliases: Sequence[str] = ()

    models: dict[str, nopal.Model] = field(default_factory=dict, init=False)  # while it is loaded
    users: int = field(default=0, init=False)
    last_used: float = field(default=0.0, init=False)
    keep_alive: float = field(default=math.inf, init=False)  # the seconds that it may stay idle
    timer: threading.Timer | None = field(default=None, init=False)

    @cached_property
    def card(self) -> cards.Card:
        return cards.Card.read(self.path, self.options)

    @cached_property
    def thinks(self) -> bool:
        return cards.thinks(self.path, self.options)

    @property
    def sees(self) -> bool:
        """Whether it has a tower, or a template for images and a source that may have one."""
        path, template = self.path.absolute(), self.card.metadata.get("tokenizer.chat_template")
        here = self.options.get("mmproj") or companions.local(path, companions.TOWER)
        return bool(here) or (companions.has_source(path) and "image" in str(template))

    @property
    def context(self) -> int:
        """One `--context` serves every model, but an encoder's cannot grow."""
        asked: int | None = self.options.get("context")
        if asked is None or (self.card.encoder and asked > self.card.context):
            return self.card.context
        return asked

    def load(self) -> dict[str, nopal.Model]:
        with ExitStack() as on_failure:
            model = nopal.load(self.path, **{**self.options, "context": self.context})
            on_failure.callback(model.close)
            model.tokenizer._prepare()  # or some request would, and hold up all the others
            adapted = {name: model.with_lora(path) for name, path in self.adapters.items()}
            on_failure.pop_all()
        return {self.name: model, **adapted}


class Pool:
    """Safe to share between threads. `hold` and `release` never block."""

    def __init__(self) -> None:
        self._loaded: list[Slot] = []
        self._changed = threading.Condition()
        self._loading = threading.Lock()  # one at a time, so that each sees what memory is left

    def loaded(self) -> list[Slot]:
        with self._changed:
            return [slot for slot in self._loaded if slot.users or slot.keep_alive]

    def hold(self, slot: Slot) -> None:
        """Keep the model from being unloaded, until `release`."""
        with self._changed:
            slot.users += 1
            if slot.timer:
                slot.timer.cancel()

    def release(self, slot: Slot, keep_alive: float = math.inf) -> None:
        with self._changed:
            slot.users -= 1
            slot.last_used, slot.keep_alive = time.time(), keep_alive
            if not slot.users and keep_alive < threading.TIMEOUT_MAX:
                slot.timer = threading.Timer(keep_alive, self._expire, [slot])
                slot.timer.daemon = True
                slot.timer.start()
            self._changed.notify_all()

    def load(self, slot: Slot) -> None:
        """Load a model that is held. If every holder leaves first, it may stay unloaded."""
        with self._loading:
            deadline = time.monotonic() + PATIENCE
            while slot.users and not slot.models:
                if room() < slot.card.memory * HEADROOM + SPARE and self._make_room(slot, deadline):
                    continue
                try:
                    models = slot.load()
                except nopal.OutOfMemoryError:
                    if self._make_room(slot, deadline):
                        continue
                    raise
                with self._changed:
                    slot.models = models
                    self._loaded.append(slot)

    def preload(self, slot: Slot) -> None:
        self.hold(slot)
        try:
            self.load(slot)
        finally:
            self.release(slot)

    def close(self) -> None:
        for slot in list(self._loaded):
            with self._changed:
                model = self._take(slot)
            if model:
                model.close()

    def _make_room(self, wanted: Slot, deadline: float) -> bool:
        """Unload the model that has been idle longest. False if there is no use in trying again."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (wanted.users and self._loaded and all(s.users for s in self._loaded)),
                deadline - time.monotonic(),
            )
            if not wanted.users:
                return True
            idle = [slot for slot in self._loaded if not slot.users]
            model = self._take(min(idle, key=lambda slot: slot.last_used)) if idle else None
        if model:
            model.close()
        return model is not None

    def _expire(self, slot: Slot) -> None:
        with self._loading:  # a load that its clients left may still be running
            with self._changed:
                due = not slot.users and slot.timer is threading.current_thread()
                model = self._take(slot) if due and slot.keep_alive < math.inf else None
            if model:
                model.close()

    def _take(self, slot: Slot) -> nopal.Model | None:
        """The model to close, which is done outside the lock since it waits for the engine."""
        if slot not in self._loaded:
            return None
        self._loaded.remove(slot)
        models, slot.models = slot.models, {}
        return models[slot.name]
