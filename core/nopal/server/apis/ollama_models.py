"""Ollama's routes that list, describe and fetch models."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from threading import Event

import nopal
from nopal import sources
from nopal.server.apis.ollama import Lines
from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.fields import Fields
from nopal.server.job import Job, Work
from nopal.server.slots import Slot
from nopal.sources import names

VERSION = "0.12.11"  # clients choose features by Ollama's number; VS Code refuses one below 0.6.4
_FOR_EVER = 100 * 365 * 86400


class _Named(Fields):
    model: str = ""
    name: str = ""  # what older clients send
    stream: bool = True


def version(_: Json) -> Work:
    return _in_thread(lambda _: {"version": VERSION})


def tags(_: Json) -> Work:
    def listed(job: Job) -> Json:
        return {"models": [_listing(*each) for each in job.catalog.served().items()]}

    return _in_thread(listed)


def running(_: Json) -> Work:
    def entry(slot: Slot) -> Json:
        expiry = (time.time() if slot.users else slot.last_used) + min(slot.keep_alive, _FOR_EVER)
        state = {"expires_at": _date(expiry), "size_vram": 0, "context_length": slot.context}
        return _listing(slot.name, slot) | state

    return _in_thread(lambda job: {"models": [*map(entry, job.catalog.pool.loaded())]})


def show(fields: Json) -> Work:
    request = _Named.of(fields)

    def shown(job: Job) -> Json:
        name, slot = job.catalog.pick(request.model or request.name)
        card, listing = slot.card, _listing(name, slot)
        capabilities: list[str] = [card.purpose]
        if card.purpose == "completion":
            capabilities += ["tools", "thinking"] if slot.thinks else ["tools"]
            capabilities += ["vision"] * slot.sees
        info = {key: value for key, value in card.metadata.items() if "chat_template" not in key}
        info["general.parameter_count"] = card.parameters
        info[f"{card.architecture}.context_length"] = slot.context
        template = slot.options.get("chat_template") or card.metadata.get("tokenizer.chat_template")
        return {
            "modified_at": listing["modified_at"],
            "details": listing["details"],
            "capabilities": capabilities,
            "model_info": info,
            "template": template or "",
            "parameters": f"num_ctx {slot.context}",
            "modelfile": "",
        }

    return _in_thread(shown)


def pull(fields: Json) -> Work:
    request = _Named.of(fields)
    cancel, state = Event(), {"status": "pulling manifest"}

    def progress(label: str, done: int, total: int) -> None:
        nonlocal state
        if cancel.is_set():
            raise nopal.CancelledError("the client left")
        digest = f"sha256:{hashlib.sha256(label.encode(errors='replace')).hexdigest()}"
        task: Json = {"status": label, "digest": digest, "total": total, "completed": done}
        state = task

    async def work(job: Job) -> Json:
        if not job.settings.allow_pull:
            raise Failure(403, "pulling is off; use `nopal pull`, or serve with --allow-pull")
        name = await asyncio.to_thread(_on_the_hub, request.model or request.name)
        job.framing = Lines() if request.stream else None

        async def fetch() -> None:
            task = asyncio.create_task(asyncio.to_thread(sources.pull, name, progress=progress))
            try:
                while not task.done():
                    await job.emit([state])
                    await asyncio.wait([task], timeout=0.25)
                task.result()
            finally:
                cancel.set()
                task.cancel()

        await job.enter(fetch)
        await job.emit([done := {"status": "success"}])
        return done

    return work


def _on_the_hub(text: str) -> str:
    """The answer is the same for a path that exists and one that does not."""
    with suppress(nopal.NopalError):
        if isinstance(names.identify(text), names.Name):
            return text
    raise Failure(404, f"{text!r:.200} is neither an alias nor an owner/repo on the hub")


def _in_thread(answer: Callable[[Job], Json]) -> Work:
    return lambda job: asyncio.to_thread(answer, job)


def _listing(name: str, slot: Slot) -> Json:
    tagged = name if ":" in name else f"{name}:latest"
    size, modified, family, parameters, quantization = 0, 0.0, "", "", ""
    with suppress(nopal.NopalError, OSError):  # a request for it will say what is wrong
        modified, card = slot.path.stat().st_mtime, slot.card
        size, family, quantization = card.size, card.architecture, card.quantization
        millions = card.parameters / 1e6
        parameters = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M"
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": _date(modified),
        "size": size,
        "digest": hashlib.sha256(repr((name, size, modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "" if name == slot.name else slot.name,
            "format": "gguf",
            "family": family,
            "families": [family],
            "parameter_size": parameters,
            "quantization_level": quantization,
        },
    }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
