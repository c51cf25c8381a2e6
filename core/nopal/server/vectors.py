"""Run the requests that write no text."""

import asyncio
from collections.abc import Callable
from threading import Event
from typing import TypeVar

from nopal.graph.values import Floats
from nopal.server.cards import Purpose
from nopal.server.encoding import Json
from nopal.server.failures import naming
from nopal.server.job import Job, Work
from nopal.server.requests import Embedding, Reading, Reranking

T = TypeVar("T")

_CUT = 'split it into shorter texts, or send "truncate": true to use only its start'
_DOCUMENT = ("document", "passage")
_INPUT_TYPES = {  # and the names that an embedder may give to its prompt for each
    **dict.fromkeys(("query", "search_query"), ("query", "search_query")),
    **dict.fromkeys((*_DOCUMENT, "search_document"), (*_DOCUMENT, "search_document")),
}


def embedding(body: Embedding, shaped: Callable[[Job, Floats], Json]) -> Work:
    def embed(job: Job, truncate: bool, cancel: Event) -> Floats:
        own = (n for n in _INPUT_TYPES.get(body.input_type, ()) if n in job.slot.card.prompts)
        prompt, inputs = next(own, None) if body.prompt is None else body.prompt, []
        for index, text in enumerate(body.input):
            with naming(f"input[{index}]", _CUT):
                inputs.append(job.model.embedding_tokens(text, prompt=prompt, truncate=truncate))
        job.record.prompt_tokens = sum(map(len, inputs))
        options = body.model_dump(include={"dimensions", "pooling", "normalize"})
        return job.model.embed(inputs, prompt=prompt, cancel=cancel, **options)

    return _work(body, "embedding", embed, shaped)


def reranking(body: Reranking, shaped: Callable[[Job, list[float]], Json]) -> Work:
    def rerank(job: Job, truncate: bool, cancel: Event) -> list[float]:
        for index, text in enumerate(body.documents):
            if cancel.is_set():
                break
            with naming(f"documents[{index}] with the query", _CUT):
                pair = job.model.rerank_tokens(body.query, text, truncate=truncate)
            job.record.prompt_tokens += len(pair)
        scores = job.model.rerank(body.query, body.documents, truncate=truncate, cancel=cancel)
        return [*map(float, scores)]

    return _work(body, "rerank", rerank, shaped)


def _work(
    body: Reading,
    purpose: Purpose,
    compute: Callable[[Job, bool, Event], T],
    shaped: Callable[[Job, T], Json],
) -> Work:
    async def work(job: Job) -> Json:
        await job.open(body, purpose)
        truncate = job.settings.truncate if body.truncate is None else body.truncate
        cancel = Event()
        try:
            return shaped(job, await asyncio.to_thread(compute, job, truncate, cancel))
        finally:
            cancel.set()

    return work
