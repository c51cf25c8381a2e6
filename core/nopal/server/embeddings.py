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
        inputs = [self._ids(f"input[{i}]", each) for i, each in enumerate(self._inputs)]
        tokens = sum(map(len, inputs))
        vectors = self._model.embed(
            inputs, pooling=body.pooling, normalize=body.normalize, cancel=self._cancel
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

    def _ids(self, place: str, given: str | list[int]) -> list[int]:
        vocab = self._model.tokenizer.vocab_size
        with naming(place):
            if isinstance(given, list) and any(type(id) is int and id >= vocab for id in given):
                raise nopal.InputError(
                    f"a token id is past this model's {vocab} tokens, so the ids are another "
                    "tokenizer's. Send text: with LangChain's OpenAIEmbeddings, set "
                    "check_embedding_ctx_length=False"
                )
            return self._model.embedding_tokens(given, truncate=self._body.truncate)

    def _encoded(self, vector: Any) -> Any:
        if self._body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
