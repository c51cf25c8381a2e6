"""Turn texts into vectors. Many texts share steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from threading import Event
from typing import Any

import numpy as np

from nopal.checks import whole
from nopal.engine import Engine
from nopal.engine.lora import Lora
from nopal.engine.sequence import Scope, common
from nopal.errors import ContextError, InputError, ModelError
from nopal.graph.values import Floats
from nopal.hooks.heads import POOLINGS
from nopal.runtime.base import Foundation
from nopal.runtime.prompts import token_ids

_PROMPT = "embedding.prompt."
_WORTH_SHARING = 4  # tokens


@contextmanager
def too_long() -> Iterator[None]:
    """An encoder's context cannot be made larger, so the usual advice would mislead."""
    try:
        yield
    except ContextError as error:
        error.advice = "shorten it, or cut it with truncate=True"
        raise


class Embedder:
    """One call's options, checked."""

    def __init__(self, base: Foundation, prompt: str | None, truncate: bool) -> None:
        if base.engine.network.reranker:
            raise InputError(
                f"{base.file.path.name} is a reranker: it scores documents, and its hidden states "
                "are no embeddings. Use `rerank`"
            )
        self._base, self._truncate = base, flag("truncate", truncate)
        self._prompt = _prompt_text(base, prompt)

    @too_long()
    def tokens(self, text: Any) -> list[int]:
        """A string gets the prompt. Ids are taken as they are."""
        prompter = self._base.prompter
        if isinstance(text, str):
            text = prompter.tokenizer._encode(
                self._prompt + text, limit=prompter.context, truncate=self._truncate
            )
        elif self._truncate and hasattr(text, "__len__") and not isinstance(text, Mapping | set):
            text = text[: prompter.context]
        return token_ids(text, "the text", prompter.vocab, prompter.context)

    def vectors(
        self,
        lora: Lora | None,
        inputs: list[list[int]],
        pooling: str | None,
        dimensions: int | None,
        normalize: bool,
        cancel: Event | None,
    ) -> Floats:
        engine = self._base.engine
        head = engine.network.head
        assert head is not None
        how = (engine.network.pooling or "mean") if pooling is None else pooling
        if how not in POOLINGS:
            raise InputError(f'pooling must be "mean", "cls" or "last", not {pooling!r}')
        if dimensions is None:
            saved = self._base.file.get("embedding.dimensions", int, 0)
            dimensions = min(saved, head.width) if saved > 0 else head.width
        width, normalize = (
            whole("dimensions", dimensions, 1, head.width),
            flag("normalize", normalize),
        )
        found = head(pool(engine, lora, inputs, how, cancel, self._unpooled()))[:, :width]
        if not normalize:
            return np.ascontiguousarray(found)
        lengths = np.sqrt(np.square(found, dtype=np.float64).sum(1, keepdims=True))
        return np.asarray(found / np.where(lengths, lengths, 1), np.float32)

    def _unpooled(self) -> int:
        """How many tokens of the prompt pooling leaves out, as sentence-transformers counts."""
        if not self._prompt or self._base.file.get("embedding.include_prompt", bool, True):
            return 0
        return len(self._base.prompter.tokenizer.encode(self._prompt, eos=False))


def _prompt_text(base: Foundation, name: object) -> str:
    file = base.file
    own = [key.removeprefix(_PROMPT) for key in file.metadata if key.startswith(_PROMPT)]
    if name is None:
        name = file.get("embedding.default_prompt", str, "")
        if name and name not in own:
            raise ModelError(f"{file.path} lacks its default prompt, {_PROMPT}{name}")
    if not isinstance(name, str):
        raise InputError(f"prompt must be the name of one of the model's prompts, not {name!r:.80}")
    if not name:
        return ""
    if name not in own:
        advice = (
            f"it has {', '.join(own)}"
            if own
            else "its file has none. Put the prefix that the model needs in each text, or use the "
            "repo of its safetensors, whose prompts Nopal keeps"
        )
        raise InputError(f"the model has no prompt named {name!r:.80}; {advice}")
    return file.get(_PROMPT + name, str)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def pool(
    engine: Engine,
    lora: Lora | None,
    inputs: Sequence[list[int]],
    pooling: str,
    cancel: Event | None,
    skip: int = 0,
) -> Floats:
    """Each input's pooled hidden state, without its first `skip` tokens unless it has no others."""
    hidden = engine.network.hidden
    vectors = np.empty((len(inputs), hidden.width), np.float32)
    sums: dict[int, Floats] = {}

    def wanted(ids: list[int]) -> int:
        return 1 if pooling == "last" else max(len(ids) - skip, 1)

    def receive(index: int, first: int, outputs: list[Floats]) -> None:
        rows, count = outputs[0], wanted(inputs[index])
        if pooling == "mean":
            # Rows are added one by one, in order, so it does not matter where steps cut a text.
            total = np.vstack([sums.pop(index), rows] if first else [rows], dtype=np.float64).sum(0)
            if first + len(rows) < count:
                sums[index] = total
            else:
                vectors[index] = total / count
        elif not first:
            vectors[index] = rows[0]

    sequence = partial(engine.sequence, lora, [hidden], Scope.of(cache_prompt=False))
    held = sequence()  # the start that a decoder's inputs share, which no other call sees
    if pooling == "last" and len(inputs) > 1 and not engine.network.encoder:
        shared = min(common(min(inputs), max(inputs)), min(map(len, inputs)) - 1)
        if shared >= _WORTH_SHARING:
            engine.evaluate(held, inputs[0][:shared], cancel=cancel)
            engine.scheduler.call(held.share)
    engine.scheduler.run(
        engine.evaluation(sequence(), ids, wanted(ids), partial(receive, index), cancel)
        for index, ids in enumerate(inputs)
    )
    if held.tokens:
        engine.scheduler.call(held.release)
    return vectors
