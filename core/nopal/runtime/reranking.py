"""Score documents against a query. The pairs share steps."""

import re
from threading import Event

import numpy as np
from numpy.typing import NDArray

from nopal.engine.lora import Lora
from nopal.errors import ContextError, InputError, ModelError
from nopal.runtime.base import Foundation
from nopal.runtime.embeddings import flag, pool, too_long
from nopal.text.tokenizer import Part, checked_text

_PLACE = re.compile(r"\{(query|document)\}")


class Ranking:
    """One query, to be paired with documents. Neither text can spell a control token."""

    @too_long()
    def __init__(self, base: Foundation, query: str, truncate: bool) -> None:
        file, reranker = base.file, base.engine.network.reranker
        if reranker is None:
            raise InputError(
                f"{file.path.name} is not a reranker, since it has no head that gives a score. "
                "Load one, such as ms-marco-minilm"
            )
        self._base, self._pooling = base, reranker.pooling
        self._truncate, self._query = flag("truncate", truncate), checked_text("the query", query)
        self._tokenizer, self._context = base.prompter.tokenizer, base.prompter.context
        try:
            self._query_ids = self._bare(query)
            if not truncate and len(self._query_ids) > self._context:
                raise ContextError(len(self._query_ids), self._context)
        except ContextError as error:
            error.what = "the query"
            raise
        template = reranker.template or file.get("tokenizer.chat_template.rerank", str, "")
        self._template = self._tokenizer._split(template)
        if template or not base.engine.network.encoder:
            if set(_PLACE.findall(template)) != {"query", "document"}:
                raise ModelError(
                    f"{file.path}: tokenizer.chat_template.rerank must be a text that has "
                    "{query} and {document}"
                )
            return
        first, last = self._tokenizer.bos_id, self._tokenizer.eos_id
        separator = file.get("tokenizer.ggml.seperator_token_id", int, last or 0)
        if first is None or last is None or not 0 <= separator < base.prompter.vocab:
            raise ModelError(f"{file.path} lacks the tokens that start, part and end a pair")
        doubled = file.get("tokenizer.ggml.add_sep_token", bool, False)  # as in RoBERTa
        self._frame = [first], [last] * doubled + [separator], [last]

    @too_long()
    def tokens(self, document: str) -> list[int]:
        checked_text("a document", document)
        ids = self._filled(document) if self._template else self._framed(document)
        if len(ids) > self._context:
            raise ContextError(len(ids), self._context)
        return ids

    def scores(
        self, lora: Lora | None, pairs: list[list[int]], cancel: Event | None
    ) -> NDArray[np.float64]:
        """In float64, since float32 would round the best documents' probabilities all to 1."""
        engine = self._base.engine
        assert engine.network.head is not None
        logits = engine.network.head(pool(engine, lora, pairs, self._pooling, cancel))[:, 0]
        return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))

    def _bare(self, text: str) -> list[int]:
        return self._tokenizer._ids([text], limit=self._context, truncate=self._truncate)

    def _framed(self, document: str) -> list[int]:
        (start, middle, end), query, own = self._frame, self._query_ids, self._bare(document)
        if self._truncate:
            query, own = _cut(query, own, self._context - len(start + middle + end))
        return start + query + middle + own + end

    def _filled(self, document: str) -> list[int]:
        """A text is tokenized with the template's words around it, and cut short of its end."""
        ids, room = self._fill(self._query, document), self._context
        while self._truncate and len(ids) > self._context and room > 0:
            query, own = _cut(self._query_ids, self._bare(document), room)
            ids = self._fill(self._tokenizer.decode(query), self._tokenizer.decode(own))
            room = len(query + own) - (len(ids) - self._context)
        return ids

    def _fill(self, query: str, document: str) -> list[int]:
        texts = {"query": query, "document": document}
        parts: list[Part] = [
            _PLACE.sub(lambda place: texts[place[1]], part) if isinstance(part, str) else part
            for part in self._template
        ]
        return self._tokenizer._ids(parts, limit=self._context, truncate=self._truncate)


def _cut(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """Shorten the longer until both fit, as transformers does."""
    room = max(room, 0)
    half = (room + (len(query) > len(document))) // 2
    query = query[: max(half, room - len(document))]
    return query, document[: room - len(query)]
