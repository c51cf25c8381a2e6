"""The requests that every API is translated to, and the library's options for each.

They are in OpenAI's words, as the library is. An unknown field is refused.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator

import nopal
from nopal.sampling.options import NUMBERS
from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported
from nopal.server.fields import Fields, Items
from nopal.server.settings import Settings
from nopal.server.synonyms import translated

MAX_CHOICES = 128
MAX_INPUTS = 2048


def _listed(value: Any) -> Any:
    """One text, or one list of ids, as a list of one."""
    ids = isinstance(value, list) and value and type(value[0]) is int
    return [value] if ids or isinstance(value, str) else value


def _not_ids(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError(
            "must be text. Token ids are refused, since they are usually another tokenizer's: "
            "with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    return value


def _text_or_ids(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("must be a string or a list of token ids")
    return value


def _text_of(document: Any) -> Any:
    if isinstance(document, dict) and document.keys() != {"text"}:
        raise ValueError('must be a string, or {"text": STRING} with nothing else')
    return document["text"] if isinstance(document, dict) else document


Document = Annotated[str, BeforeValidator(_text_of)]
Text = Annotated[str, BeforeValidator(_not_ids)]
Prompt = Annotated[Any, AfterValidator(_text_or_ids)]  # the library checks the ids


class Body(Fields):
    passed: ClassVar[tuple[str, ...]] = ()  # the library checks these, under the same names
    _passed: Json

    model: str = ""
    num_ctx: int = 0  # the context that the client counts on
    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    cache_prompt: bool = True

    @classmethod
    def of(cls, fields: Json) -> Self:
        given = translated(fields)
        passed = {name: given.pop(name) for name in cls.passed if name in given}
        for name in given:  # pydantic would list them all, and there may be a million
            if name not in cls.model_fields:
                raise unsupported(name)
        body = super().of(given)
        body._passed = passed
        return body


class StreamOptions(Fields):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: Literal[False] = False


class Generating(Body):
    passed: ClassVar[tuple[str, ...]] = (*(NUMBERS.keys() - {"seed"}), "stop", "response_format")

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] = -1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[Any, Any] = Field(default={})
    stop_token_ids: Items[int] = Field(default=[], max_length=64)
    ignore_eos: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _paired(cls, pairs: Any) -> Any:
        """Biases may come as [id, bias], where a bias of false forbids the token."""
        if not isinstance(pairs, list):
            return pairs
        if not all(isinstance(p, list) and len(p) == 2 and isinstance(p[0], int) for p in pairs):
            raise ValueError("as a list holds [token id, bias] pairs")
        return {token: float("-inf") if bias is False else bias for token, bias in pairs}

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        """How many to list beside each token's log-probability, or None for no such list."""
        raise NotImplementedError

    def seed_of(self, choice: int) -> int | None:
        return None if self.seed == -1 else (self.seed + choice) % (1 << 64)

    def options(self, model: nopal.Model, settings: Settings) -> Json:
        """All but the seed and the cache's."""
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", ", except as the same number as n")
        options, tokenizer = dict(self._passed), model.tokenizer
        unlimited = {"max_tokens": model.context, "top_k": 0, "repeat_last_n": model.context}
        options |= {name: value for name, value in unlimited.items() if options.get(name) == -1}
        if not all(map(tokenizer.is_control, self.stop_token_ids)):
            raise unsupported("stop_token_ids", ", except for control tokens; give text as stop")
        stops = options["stop"] if isinstance(options.get("stop"), list) else [options.get("stop")]
        options["stop"] = [stop for stop in stops if stop not in ("", None)]
        options["stop"] += map(tokenizer.token, self.stop_token_ids)
        banned = dict.fromkeys(_controls(tokenizer) if self.ignore_eos else (), float("-inf"))
        return options | {"logit_bias": self.logit_bias | banned, "logprobs": self.alternatives()}


class Chat(Generating):
    passed: ClassVar[tuple[str, ...]] = (
        *Generating.passed,
        *("tools", "tool_choice", "parallel_tool_calls"),
        *("think", "template_options", "continue_final_message", "drop_old_turns"),
    )

    messages: Items[Json]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    add_generation_prompt: bool = True
    # These ask for what happens anyway.
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    @field_validator("messages")
    @classmethod
    def _self_contained(cls, messages: list[Json]) -> list[Json]:
        """A client must not make the server open a file or an address."""
        for index, message in enumerate(messages):
            place = f"messages[{index}].content"
            if message.get("role") == "user" and message.get("content") is None:
                raise Failure(400, f"messages[{index}] has no content", param=place)
            for number, url in _images(message.get("content")):
                if not isinstance(url, str) or url[:5].lower() != "data:":
                    advice = " with an image that is not a data: URL; the server fetches nothing"
                    raise unsupported(f"{place}[{number}]", advice)
        return messages

    def prompts(self) -> list[Any]:
        return [self.messages]

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def options(self, model: nopal.Model, settings: Settings) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if not (self.add_generation_prompt or self._passed.get("continue_final_message")):
            raise unsupported("add_generation_prompt", " as false without continue_final_message")
        options = super().options(model, settings)
        if "enable_thinking" not in options.get("template_options", ()):
            options.setdefault("think", settings.think)
        return options


class Completion(Generating):
    prompt: Annotated[Items[Prompt], Field(min_length=1), BeforeValidator(_listed)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    special: bool = True  # the client is its own template, as an editor that fills a gap is
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        if len(self.prompt) * self.n > MAX_CHOICES:
            message = f"prompt may hold 1 to {MAX_CHOICES // self.n} prompts when n is {self.n}"
            raise Failure(400, message, param="prompt")
        return self.prompt

    def alternatives(self) -> int | None:
        return self.logprobs

    def options(self, model: nopal.Model, settings: Settings) -> Json:
        return {"max_tokens": 16, **super().options(model, settings)}

    def encoding(self, prompt: str | list[int]) -> Json:
        """The options that say how this prompt becomes ids."""
        plain = isinstance(prompt, str) and not self.add_special_tokens
        return {"bos": False if plain else None, "special": self.special}


class Reading(Body):
    truncate: bool | None = None


class Embedding(Reading):
    input: Annotated[
        Items[Text], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_listed)
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["mean", "cls", "last"] | None = None
    normalize: bool = True
    prompt: str | None = None  # the name of one of the embedder's own
    input_type: str = ""
    add_special_tokens: Literal[True] = True


class Reranking(Reading):
    query: str
    documents: Annotated[Items[Document], Field(max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    # These ask for what happens anyway.
    rank_fields: Items[Literal["text"]] = Field(default=[])
    max_chunks_per_doc: Literal[1] = 1


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _images(content: Any) -> Iterator[tuple[int, Any]]:
    for number, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
            image = part.get(part["type"])
            yield number, image.get("url") if isinstance(image, dict) else image


@lru_cache(maxsize=1)
def _controls(tokenizer: nopal.Tokenizer) -> list[int]:
    ids = range(tokenizer.vocab_size)
    return [id for id in ids if tokenizer.is_control(id) or id == tokenizer.eos_id]
