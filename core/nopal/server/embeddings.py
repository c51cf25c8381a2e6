"""/v1/embeddings"""

import asyncio
import base64
from threading import Event
from typing import Any

import nopal
from nopal.server.choices import Emit
from nopal.server.encoding import Json
from nopal.server.failures import Failure, naming
from nopal.server.requests import MAX_INPUTS, Embedding, batch


class Embeddings:
    def __init__(self, name: str, model: nopal.Model, body: Embedding) -> None:
        self._name = name
        self._model = model
        self._body = body
        self._inputs = batch(body.input, "input", MAX_INPUTS)
        self._cancel = Event()

    async def run(self, emit: Emit) -> Json:
        try:
            return await asyncio.to_thread(self._embed)
        finally:
            self._cancel.set()

    def _embed(self) -> Json:
        body = self._body
        tokens = sum(self._count(f"input[{i}]", each) for i, each in enumerate(self._inputs))
        pooling: Any = body.pooling or "mean"
        vectors = self._model.embed(
            self._inputs, pooling=pooling, normalize=body.normalize, cancel=self._cancel
        )
        if body.dimensions not in (None, vectors.shape[1]):
            message = f"this model's embeddings have {vectors.shape[1]} dimensions"
            raise Failure(400, message, param="dimensions")
        return {
            "object": "list",
            "model": self._name,
            "data": (
                {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
                for index, vector in enumerate(vectors)
            ),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _count(self, place: str, given: str | list[int]) -> int:
        """The tokens of one input, which is refused by its place if it is bad."""
        model = self._model
        with naming(place):
            ids = model.tokenizer.encode(given) if isinstance(given, str) else given
            if not ids or not all(type(id) is int and id >= 0 for id in ids):
                raise nopal.InputError("give some text, or token ids that are whole numbers")
            if max(ids) >= model.tokenizer.vocab_size:
                raise nopal.InputError(
                    f"the token id {max(ids)} is past this model's {model.tokenizer.vocab_size} "
                    "tokens, so the ids are another tokenizer's. Send text: with LangChain's "
                    "OpenAIEmbeddings, set check_embedding_ctx_length=False"
                )
            if len(ids) > model.context:
                raise nopal.ContextError(len(ids), model.context)
        return len(ids)

    def _encoded(self, vector: Any) -> Any:
        if self._body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
