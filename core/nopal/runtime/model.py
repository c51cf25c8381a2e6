"""A loaded model: immutable, and shared between threads and sessions."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import Any, Literal, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from nopal.checks import whole
from nopal.engine.lora import Lora
from nopal.engine.sequence import Scope
from nopal.errors import ContextError, InputError, NopalError
from nopal.graph.values import Floats
from nopal.hooks.scopes import Stage
from nopal.runtime import scoring
from nopal.runtime.base import Foundation, read_lora
from nopal.runtime.embeddings import Embedder
from nopal.runtime.generation import Generation
from nopal.runtime.prompts import Message, Tool, token_ids
from nopal.runtime.replier import ChatOptions, GenerateOptions, Replier
from nopal.runtime.reply import Reply
from nopal.runtime.request import Request
from nopal.runtime.reranking import Ranking
from nopal.runtime.session import Session
from nopal.runtime.vision import PromptImages
from nopal.sampling.options import MAX_TOP_LOGPROBS, cache_options
from nopal.text import Tokenizer

T = TypeVar("T")
Text = str | Sequence[int]


class Model(Replier):
    """Made by `nopal.load`. Calls from any thread share its steps and its prefix cache.

    `recipe` makes the same model in another process, with no adapter.
    """

    def __init__(self, base: Foundation, recipe: Callable[[], "Model"]) -> None:
        super().__init__(base.prompter, base.sight)
        self._base = base
        self._engine = base.engine
        self._recipe = recipe
        self._lora: Lora | None = None
        self._adapter: tuple[str, float] | None = None
        self._owns_base = True
        self._closed = False

    @property
    def path(self) -> Path:
        """The GGUF file."""
        return self._base.file.path

    @property
    def architecture(self) -> str:
        """The name of the plugin that runs the model."""
        plugin = self._base.hooks.architecture
        return plugin.name if plugin else self._base.file.architecture

    @property
    def tokenizer(self) -> Tokenizer:
        return self._prompter.tokenizer

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._prompter.context

    @property
    def threads(self) -> int:
        return self._engine.threads

    @property
    def weight_bytes(self) -> int:
        """The most memory that the weights will take."""
        return sum(engine.weights.nbytes for engine in self._base.engines)

    @property
    def disk_bytes(self) -> int:
        """The weights that have no room in memory, and are read from the file as they are used."""
        return sum(engine.weights.from_disk for engine in self._base.engines)

    @property
    def closed(self) -> bool:
        return self._closed or self._engine.scheduler.closed

    def with_lora(self, path: str | os.PathLike[str], scale: float = 1.0) -> "Model":
        """The base model under an adapter, on the same weights and in the same steps."""
        self._check_open()
        base, adapted = self._base, Model(self._base, self._recipe)
        adapted._lora, found = read_lora(path, scale, base.file, base.hooks, base.engine)
        adapted._adapter, adapted._owns_base = (found, scale), False
        return adapted

    def session(self) -> Session:
        """A new, empty KV cache."""
        self._check_decoder()
        return Session(self._base, self._lora)

    def load_session(self, path: str | os.PathLike[str]) -> Session:
        """A session that goes on from where `Session.save` left it."""
        session = self.session()
        session._load(path)
        return session

    def chat_batch(
        self, conversations: Iterable[Sequence[Message]], **options: Unpack[ChatOptions]
    ) -> list[Reply]:
        """Answer conversations together. Each reply equals that of `chat` with these options."""
        return self._batch("conversations", conversations, lambda each: self._chat(each, options))

    def generate_batch(
        self, prompts: Iterable[Text], **options: Unpack[GenerateOptions]
    ) -> list[Reply]:
        """Continue prompts together. Each reply equals that of `generate` with these options."""
        return self._batch("prompts", prompts, lambda each: self._generate(each, options))

    def chat_tokens(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The prompt that `chat` would use, which ends ready for the reply."""
        images = PromptImages(self._sight, self.tokenizer)
        ids = self._prompter.chat_tokens(
            messages,
            images=images,
            tools=tools,
            think=think,
            template_options=template_options,
            continue_final_message=continue_final_message,
        )
        return images.resolve(ids)[0]

    def score(
        self,
        prompt: Text,
        continuations: Iterable[Text],
        *,
        top: int = 0,
        cancel: Event | None = None,
        cache_salt: str | None = None,
        cache_prompt: bool = True,
    ) -> list[scoring.Score]:
        """How likely each continuation is after the prompt, with `top` alternatives a token."""
        self._check_decoder()
        top, ids = whole("top", top, 0, MAX_TOP_LOGPROBS), self._prompter.raw(prompt, "prompt")

        def checked(text: Text) -> list[int]:
            if isinstance(text, str):
                text = self.tokenizer._ids([ids[-1:], text], limit=self.context)[1:]
            tokens = token_ids(text, "a continuation", self._prompter.vocab, self.context)
            if len(ids) + len(tokens) - 1 > self.context:
                raise ContextError(len(ids) + len(tokens) - 1, self.context)
            return tokens

        endings = _each("continuations", continuations, checked)
        scope = Scope.of(**cache_options(cache_salt, cache_prompt))
        return scoring.score(self._engine, self._lora, ids, endings, top, cancel, scope)

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        dimensions: int | None = None,
        pooling: Literal["mean", "cls", "last"] | None = None,
        normalize: bool = True,
        truncate: bool = False,
        cancel: Event | None = None,
    ) -> Floats:
        """A vector for each text, a row each. One string gives one vector.

        `prompt` names one of the model's own, or is "" for none. `dimensions` keeps the first
        values. Without these or `pooling`, the file says, and the pooling is else the mean.
        """
        self._check_open()
        embedder = Embedder(self._base, prompt, truncate)
        inputs = _each("texts", [texts] if isinstance(texts, str) else texts, embedder.tokens)
        vectors = embedder.vectors(self._lora, inputs, pooling, dimensions, normalize, cancel)
        return vectors[0] if isinstance(texts, str) else vectors

    def embedding_tokens(
        self, text: Text, *, prompt: str | None = None, truncate: bool = False
    ) -> list[int]:
        """The ids that `embed` would use."""
        return Embedder(self._base, prompt, truncate).tokens(text)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        cancel: Event | None = None,
    ) -> NDArray[np.float64]:
        """The probability that each document answers the query, in the documents' order."""
        self._check_open()
        ranking = Ranking(self._base, query, truncate)
        return ranking.scores(self._lora, _each("documents", documents, ranking.tokens), cancel)

    def rerank_tokens(self, query: str, document: str, *, truncate: bool = False) -> list[int]:
        """The ids that `rerank` would use for this pair."""
        return Ranking(self._base, query, truncate).tokens(document)

    def activations(
        self, prompt: str | Sequence[int], *, layers: int | Iterable[int] | None = None
    ) -> dict[Stage, Floats]:
        """What passes between the hooks, as (layer, stage) to an array with a row for each token.

        The layer is None for the stages outside the layers, which naming `layers` leaves out.
        NaN is returned, not refused, so that its source can be found.
        """
        self._check_open()
        stages = dict(self._engine.network.stages)
        if layers is not None:
            count = self._engine.network.config.layers
            named = layers if isinstance(layers, Iterable) else [layers]
            wanted = {whole("layers", layer, -count, count - 1) % count for layer in named}
            stages = {stage: value for stage, value in stages.items() if stage[0] in wanted}
        ids = self._prompter.raw(prompt, "prompt")
        if not stages:
            return {}
        sequence = self._engine.sequence(self._lora, stages.values())
        arrays = self._engine.evaluate(sequence, ids, all_rows=True, finite=False)
        return dict(zip(stages, arrays, strict=True))

    def close(self) -> None:
        """Free the weights, caches and threads. A call in progress raises an error.

        A model from `with_lora` closes only itself.
        """
        self._closed = True
        if self._owns_base:
            self._base.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the path and the options, so that the other side loads the file itself."""
        self._check_open()
        return _reload, (self._recipe, self._adapter)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"context {self.context}"
        return f"<nopal.Model {self.architecture} {self.path.name!r}, {state}>"

    def _chat(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Generation:
        self._check_decoder()
        return super()._chat(messages, options)

    def _request(self, generation: Generation) -> Request:
        self._check_decoder()
        sequence = self._engine.sequence(self._lora)
        return Request(generation, self._engine.scheduler, sequence, self._base.drafter())

    def _batch(self, name: str, items: Any, start: Callable[[Any], Generation]) -> list[Reply]:
        generations = _each(name, items, start)
        self._engine.scheduler.run(map(self._request, generations))
        return [generation.reply() for generation in generations]

    def _owning(self) -> Self:
        self._owns_base = True
        return self

    def _check_open(self) -> None:
        if self.closed:
            raise NopalError("this model is closed")

    def _check_decoder(self) -> None:
        self._check_open()
        if self._engine.network.reranker:
            raise InputError(f"{self.path.name} is a reranker, and cannot write text. Use `rerank`")
        if self._engine.network.encoder:
            raise InputError(
                f"{self.path.name} is an encoder: it turns texts into vectors, and cannot write "
                "text. Use `embed`"
            )


def _each(name: str, items: Any, read: Callable[[Any], T]) -> list[T]:
    """Read every item before any work starts, and say which one is bad."""
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
        raise InputError(f"{name} must be a list, not {type(items).__name__}")
    results = []
    for index, item in enumerate(items):
        try:
            results.append(read(item))
        except ContextError as error:
            error.what = f"{name}[{index}]"
            raise
        except InputError as error:
            raise InputError(f"{name}[{index}]: {error}") from None
    return results


def _reload(recipe: Callable[[], Model], adapter: tuple[str, float] | None) -> Model:
    return recipe() if adapter is None else recipe().with_lora(*adapter)._owning()
