"""Every API's routes, and a way to call them with no transport."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Any

import nopal
from nopal.server.apis import anthropic, ollama, ollama_models, openai, rerank, responses
from nopal.server.catalog import Catalog
from nopal.server.encoding import Json, whole
from nopal.server.failures import Failure
from nopal.server.fields import shallow_object
from nopal.server.job import Job, Work
from nopal.server.settings import Settings

Translate = Callable[[Json], Work]  # takes a POST's body, or the parameters in a GET's path

OPENAI: dict[str, Translate] = {
    "/v1/chat/completions": openai.chat,
    "/v1/completions": openai.completion,
    "/v1/responses": responses.response,
    "/v1/embeddings": openai.embeddings,
}
POST: dict[str, Translate] = {
    **OPENAI,
    "/v1/messages": anthropic.message,
    "/v1/messages/count_tokens": anthropic.count_tokens,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/reranking", "/v1/reranking"), rerank.rerank),
    "/v2/rerank": partial(rerank.rerank, with_documents=False),
    "/api/chat": ollama.chat,
    "/api/generate": ollama.generate,
    "/api/embed": ollama.embed,
    "/api/embeddings": ollama.embed_one,
    "/api/show": ollama_models.show,
    "/api/pull": ollama_models.pull,
}
GET: dict[str, Translate] = {
    "/v1/models": openai.models,
    "/v1/models/{name:path}": openai.model,
    "/api/tags": ollama_models.tags,
    "/api/ps": ollama_models.running,
    "/api/version": ollama_models.version,
}
_ERRORS = {
    "/api/": ollama.error,
    "/v1/messages": anthropic.error,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/"), rerank.error),
}


def error_body(path: str, failure: Failure) -> Json:
    """In the shape of the API that the path belongs to, whether or not it is a route."""
    shapes = (shaped for start, shaped in _ERRORS.items() if path.startswith(start))
    return next(shapes, openai.error)(failure)


def answer(catalog: Catalog, path: Any, fields: Any, cancel: Event | None = None) -> Json:
    """A whole response of OpenAI's, or else a Failure. Threads share the model's steps."""

    async def run(work: Work) -> Json | None:
        with Job(catalog, Settings()) as job:
            task = asyncio.create_task(work(job))
            while not (await asyncio.wait([task], timeout=0.1))[0]:
                if cancel and cancel.is_set():
                    raise nopal.CancelledError("the request was cancelled")
            return task.result()

    if not isinstance(path, str) or path not in OPENAI:
        raise Failure(404, f"the url must be one of {', '.join(OPENAI)}, not {path!r:.80}")
    try:
        body = asyncio.run(run(OPENAI[path](shallow_object(fields) | {"stream": None})))
        assert body is not None
        response: Json = json.loads(whole(body))
    except nopal.CancelledError:
        raise
    except Exception as error:
        raise Failure.of(error) from None
    return response
