"""Reranking, as Cohere's and Jina's clients ask for it."""

import uuid

from nopal.server.encoding import Json
from nopal.server.failures import Failure
from nopal.server.job import Job, Work
from nopal.server.requests import Reranking
from nopal.server.vectors import reranking


def error(failure: Failure) -> Json:
    """Cohere's clients read `message`, and Jina's `detail`."""
    return dict.fromkeys(("message", "detail"), str(failure))


def rerank(fields: Json, *, with_documents: bool = True) -> Work:
    body = Reranking.of({"return_documents": with_documents} | fields)

    def shaped(job: Job, scores: list[float]) -> Json:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in best
        )
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.record.prompt_tokens)
        head = {"id": uuid.uuid4().hex, "object": "list", "model": job.name}
        return {**head, "results": results, "usage": usage}

    return reranking(body, shaped)
