"""The request bodies, and the library's options for each. An unknown field is refused."""

import json
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

import nopal
from nopal.sampling.options import NUMBERS
from nopal.server.dialects import translated
from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported

MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_DEPTH = 200
MAX_BRACKETS = 1 << 20


def decoded(data: bytes | bytearray) -> Any:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:  # each costs 30 times its bytes
        message = f"the request body has over {MAX_BRACKETS} opening brackets, the limit"
        raise Failure(413, message, "request_too_large")
    try:
        # The parser is C, and lets other threads run only when it calls a function in Python.
        return json.loads(data, parse_int=lambda t: int(t), parse_float=lambda t: float(t))
    except (ValueError, RecursionError) as error:
        raise Failure(400, f"the request body is not JSON: {error}") from None


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Body(Strict):
    passed: ClassVar[tuple[str, ...]] = ()  # the library checks these, under the same names
    _passed: Json

    model: str = ""
    num_ctx: int = 0  # the context that the client counts on

    @classmethod
    def of(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise Failure(400, "the request body must be a JSON object")
        _check_depth(fields)
        given = translated(fields)
        passed = {name: given.pop(name) for name in cls.passed if name in given}
        for name in given:  # pydantic would list them all, and there may be a million
            if name not in cls.model_fields:
                raise unsupported(name)
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                raise unsupported(name) from None
            raise Failure(400, f"{name}: {first['msg']}", param=name) from None
        body._passed = passed
        return body


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class Generating(Body):
    passed: ClassVar[tuple[str, ...]] = (
        *(NUMBERS.keys() - {"seed"}),
        "stop",
        "logit_bias",
        "response_format",
    )

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] = -1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop_token_ids: list[int] = Field(default=[], max_length=64)
    ignore_eos: bool = False

    def seed_of(self, choice: int) -> int | None:
        return None if self.seed == -1 else (self.seed + choice) % (1 << 64)

    def options(self, model: nopal.Model) -> Json:
        """All but the seed."""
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
        biases = options.get("logit_bias", {})
        biases = _paired(biases) if isinstance(biases, list) else biases
        if self.ignore_eos and isinstance(biases, dict):
            biases = biases | dict.fromkeys(_controls(tokenizer), float("-inf"))
        return options | {"logit_bias": biases}


class Conversing(Generating):
    passed: ClassVar[tuple[str, ...]] = (
        *Generating.passed,
        *("tools", "tool_choice", "parallel_tool_calls"),
        *("think", "template_options", "continue_final_message"),
    )


class Chat(Conversing):
    messages: Any
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    add_generation_prompt: bool = True
    # These ask for what happens anyway.
    store: Literal[False] = False
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    def options(self, model: nopal.Model) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if not (self.add_generation_prompt or self._passed.get("continue_final_message")):
            raise unsupported("add_generation_prompt", " as false without continue_final_message")
        return super().options(model) | {"logprobs": self.top_logprobs if self.logprobs else None}


class Completion(Generating):
    prompt: Any
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    special: bool = False
    add_special_tokens: bool = True

    def options(self, model: nopal.Model) -> Json:
        return {"max_tokens": 16, **super().options(model), "logprobs": self.logprobs}

    def encoding(self, prompt: str | list[int]) -> Json:
        """The options that say how this prompt becomes ids."""
        plain = isinstance(prompt, str) and not self.add_special_tokens
        return {"bos": False if plain else None, "special": self.special}


class Embedding(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["mean", "cls", "last"] | None = None
    normalize: bool = True
    truncate: bool = False
    add_special_tokens: Literal[True] = True


def batch(value: Any, name: str, limit: int) -> list[str | list[int]]:
    """A field that holds one text, one list of ids, or a list of either."""
    single = not isinstance(value, list) or (value and not isinstance(value[0], str | list))
    items = [value] if single else value
    if not 1 <= len(items) <= limit or (single and not isinstance(value, str | list)):
        message = (
            f"{name} must be a string, a list of token ids, or a list of 1 to {limit} of those"
        )
        raise Failure(400, message, param=name)
    for index, item in enumerate(items):
        if not isinstance(item, str | list):
            place = f"{name}[{index}]"
            raise Failure(400, f"{place} must be a string or a list of token ids", param=place)
    return list(items)


def _check_depth(fields: Json) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return
    raise Failure(400, f"the request body is nested more than {MAX_DEPTH} deep, the limit")


def _paired(pairs: list[Any]) -> dict[int, Any]:
    """Biases as [id, bias], where a bias of false forbids the token."""
    if not all(isinstance(p, list) and len(p) == 2 and isinstance(p[0], int) for p in pairs):
        raise Failure(400, "logit_bias as a list holds [token id, bias] pairs", param="logit_bias")
    return {token: float("-inf") if bias is False else bias for token, bias in pairs}


@lru_cache(maxsize=1)
def _controls(tokenizer: nopal.Tokenizer) -> list[int]:
    ids = range(tokenizer.vocab_size)
    return [id for id in ids if tokenizer.is_control(id) or id == tokenizer.eos_id]
