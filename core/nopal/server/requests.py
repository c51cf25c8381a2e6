"""The request bodies. A field that is not listed here is refused, unless it is null."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request

from nopal.server.failures import Failure

MAX_CHOICES = 128
MAX_INPUTS = 2048


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Body(_Strict):
    model: str = ""  # any name will do
    user: str = ""

    @classmethod
    async def read(cls, request: Request, limit: int) -> Self:
        too_large = Failure(413, f"the request body is over {limit} bytes", "request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
            fields = json.loads(data)
        except (ValueError, RecursionError, ClientDisconnect) as error:
            raise Failure(400, f"the request body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise Failure(400, "the request body must be a JSON object")
        try:
            return cls.model_validate({k: v for k, v in fields.items() if v is not None})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                message = f"{name} is not supported"
                raise Failure(400, message, "unsupported_parameter", name) from None
            raise Failure(400, f"{name}: {first['msg']}", param=name) from None


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Sampling(_Strict):
    """Passed to the library under the same names, which checks them."""

    max_tokens: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    repeat_penalty: Any = None
    repeat_last_n: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    stop: Any = None
    logit_bias: Any = None
    response_format: Any = None


class Generating(Body, _Sampling):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] = -1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def options(self, choice: int) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in _Sampling.model_fields}
        if self.seed != -1:
            options["seed"] = (self.seed + choice) % (1 << 64)
        return options


class Chat(Generating):
    messages: Any
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    # These ask for what happens anyway, or only label the request.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""

    def options(self, choice: int) -> dict[str, Any]:
        limit = self.max_completion_tokens
        if limit is not None and self.max_tokens not in (None, limit):
            raise Failure(400, "max_tokens and max_completion_tokens differ", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        options = super().options(choice)
        if limit is not None:
            options["max_tokens"] = limit
        return options | {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class Completion(Generating):
    prompt: Any
    max_tokens: Any = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    special: bool = False
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def options(self, choice: int) -> dict[str, Any]:
        return super().options(choice) | {"logprobs": self.logprobs, "special": self.special}


class Embedding(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["mean", "last"] = "mean"


def batch(value: Any, name: str, limit: int) -> list[str | list[int]]:
    """A field that holds one text, one list of ids, or a list of either."""
    single = not isinstance(value, list) or (value and not isinstance(value[0], str | list))
    items = [value] if single else value
    if not 1 <= len(items) <= limit or not all(isinstance(item, str | list) for item in items):
        message = (
            f"{name} must be a string, a list of token ids, or a list of 1 to {limit} of those"
        )
        raise Failure(400, message, param=name)
    return list(items)
