"""From the body of a request to that of its response, with no transport."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from threading import Event
from typing import Any

import nopal
from nopal.server.choices import Choices, Emit
from nopal.server.embeddings import Embeddings
from nopal.server.encoding import Json, whole
from nopal.server.failures import Failure
from nopal.server.items import ResponseShape
from nopal.server.requests import MAX_CHOICES, Body, Chat, Completion, Embedding, batch
from nopal.server.responses import Responding
from nopal.server.shapes import ChatShape, Shape, TextShape

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responding,
    "/v1/embeddings": Embedding,
}


class Catalog:
    """A model and its adapters, by the names that requests give."""

    def __init__(
        self, name: str, model: nopal.Model, adapters: Mapping[str, nopal.Model] | None = None
    ) -> None:
        self.name = name
        self.models = {name: model, **(adapters or {})}

    def pick(self, name: str) -> tuple[str, nopal.Model]:
        """A lone model answers to any name. Among several, a misspelt name must not pass."""
        if not name or len(self.models) == 1:
            name = self.name
        if name not in self.models:
            message = f"there is no model {name!r:.80}; the models are {', '.join(self.models)}"
            raise Failure(404, message, "model_not_found", "model")
        return name, self.models[name]


@dataclass(frozen=True)
class Call:
    """A checked request. With a `stream`, its answer is the events that `run` emits."""

    run: Callable[[Emit], Coroutine[Any, Any, Json | None]]
    stream: Shape | None = None


def prepare(catalog: Catalog, path: str, fields: Any) -> Call:
    if not isinstance(path, str) or path not in BODIES:
        raise Failure(404, f"the url must be one of {', '.join(BODIES)}, not {path!r:.80}")
    body = BODIES[path].of(fields)
    name, model = catalog.pick(body.model)
    if body.num_ctx > model.context:
        message = f"num_ctx is {body.num_ctx}, but the context holds {model.context}; see --context"
        raise Failure(400, message, param="num_ctx")
    shape: Shape
    if isinstance(body, Chat):
        prompts, shape = [body.messages], ChatShape(name, model.tokenizer, body)
    elif isinstance(body, Responding):
        prompts, shape = [body.messages()], ResponseShape(name, body)
    elif isinstance(body, Completion):
        prompts = batch(body.prompt, "prompt", MAX_CHOICES // body.n)
        shape = TextShape(name, model.tokenizer, body)
    else:
        assert isinstance(body, Embedding)
        return Call(Embeddings(name, model, body).run)
    return Call(Choices(model, body, prompts, shape).run, shape if body.stream else None)


def answer(catalog: Catalog, path: str, fields: Any, cancel: Event | None = None) -> Json:
    """The whole response, or else a Failure. Calls from several threads share the model's steps."""

    async def run(call: Call) -> Json | None:
        work = asyncio.create_task(call.run(discard))
        while not (await asyncio.wait([work], timeout=0.1))[0]:
            if cancel and cancel.is_set():
                raise nopal.CancelledError("the request was cancelled")
        return work.result()

    if isinstance(fields, dict) and "stream" in fields:
        fields = fields | {"stream": None}
    try:
        body = asyncio.run(run(prepare(catalog, path, fields)))
        assert body is not None
        response: Json = json.loads(whole(body))
    except nopal.CancelledError:
        raise
    except Exception as error:
        raise Failure.of(error) from None
    return response


async def discard(events: list[Json]) -> None:
    """Takes the events of a request that is not streamed, and gives other tasks a turn."""
    await asyncio.sleep(0)
