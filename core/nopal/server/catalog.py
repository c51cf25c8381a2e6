"""Which model answers to a name. A name is only ever looked up: it is never opened or fetched."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nopal
from nopal.server.cards import Purpose
from nopal.server.failures import Failure
from nopal.server.slots import Pool, Slot
from nopal.sources import cache, names

_NOUNS = {"completion": "a chat model", "embedding": "an embedder", "rerank": "a reranker"}
_VERBS = {"completion": "write text", "embedding": "embed", "rerank": "rerank"}


class Catalog:
    """Given `cache_options` to load them with, it also has whatever the model cache holds."""

    def __init__(
        self, slots: Sequence[Slot], cache_options: Mapping[str, Any] | None = None
    ) -> None:
        self.pool = Pool()
        self._given = list(slots)
        self._cache_options = cache_options
        self._cached: dict[tuple[str, Path], Slot] = {}
        self._scanning = threading.Lock()
        self._served = _by_name(slots)

    def served(self) -> dict[str, Slot]:
        """Every model and adapter, by its name. This looks at the cache again."""
        if self._cache_options is not None:
            with self._scanning:
                found = {(s.name, s.path): s for s in self._scan(self._cache_options)}
                self._cached = {key: self._cached.get(key, slot) for key, slot in found.items()}
                self._served = _by_name([*self._given, *self._cached.values()])
        return self._served

    def pick(self, asked: str, purpose: Purpose | None = None) -> tuple[str, Slot]:
        """A lone model answers to any name. Among several, a misspelt name must not pass."""
        found = _find(self._served, asked)
        if found is None or not found[1].path.exists():
            found = _find(self.served(), asked)
        served = self._served
        if found is None and (not asked or len(served) == 1):
            fitting = (
                each for each in served.items() if purpose in (None, _purpose_of(each[1], served))
            )
            found = next(fitting, None)
            if found is None and len(served) == 1 and purpose != "embedding":
                found = next(iter(served.items()))
        if found is None:
            raise _not_found(asked, purpose, served)
        name, slot = found
        if purpose and not _can(slot, purpose):
            message = f"{name} is {_NOUNS[slot.card.purpose]}, and cannot {_VERBS[purpose]}"
            raise Failure(400, message, param="model")
        return found

    def _scan(self, options: Mapping[str, Any]) -> list[Slot]:
        """A model goes by its shortest alias, or else its repo or its folder's name."""
        aliases, slots = names.aliases(), []
        taken = {name.lower() for name in _by_name(self._given)}
        for entry in cache.entries():
            if any(slot.path == entry.files[0] for slot in self._given):
                continue
            known = [alias for alias, to in aliases.items() if to.lower() == entry.name.lower()]
            known.sort(key=len)
            known += [Path(entry.name).name] * Path(entry.name).is_absolute() + [entry.name]
            if known := [name for name in known if name.lower() not in taken]:
                slots.append(Slot(known[0], entry.files[0], options, aliases=known[1:]))
                taken.update(map(str.lower, known))
        return slots


def _by_name(slots: Sequence[Slot]) -> dict[str, Slot]:
    return {name: slot for slot in slots for name in (slot.name, *slot.adapters)}


def _find(served: Mapping[str, Slot], asked: str) -> tuple[str, Slot] | None:
    """As Ollama does, overlook the letter case and `:latest`."""
    if asked in served:
        return asked, served[asked]
    known = [(name, name) for name in served]
    known += [(alias, slot.name) for slot in served.values() for alias in slot.aliases]
    wanted = _plain(asked)
    return next(((name, served[name]) for each, name in known if _plain(each) == wanted), None)


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _purpose_of(slot: Slot, served: Mapping[str, Slot]) -> str:
    try:
        return slot.card.purpose
    except nopal.NopalError:
        if len(served) == 1:
            raise
        return "nothing"  # a broken file must not stand in another's way


def _can(slot: Slot, purpose: Purpose) -> bool:
    card = slot.card
    if purpose == "completion":
        return not card.encoder
    return card.purpose == purpose or (purpose, card.purpose) == ("embedding", "completion")


def _not_found(asked: str, purpose: Purpose | None, served: Mapping[str, Slot]) -> Failure:
    message = f"there is no model {asked!r:.80}" if asked else "the request names no model"
    if not served:
        message += "; the server has none until `nopal pull` gets one"
    elif purpose == "embedding" and len(served) == 1:
        ((name, slot),) = served.items()
        message += (
            f", and {name} is {_NOUNS[slot.card.purpose]}. Serve an embedder, such as all-minilm"
        )
        if _can(slot, purpose):
            message += f", or name {name} to pool its hidden states, which search poorly"
    else:
        message += f"; the models are {', '.join(served)}"
    return Failure(404, message, "model_not_found", "model")
