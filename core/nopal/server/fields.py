"""Read a request's JSON, and check it with pydantic."""

import json
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from nopal.server.encoding import Json
from nopal.server.failures import Failure, unsupported

MAX_DEPTH = 200
MAX_BRACKETS = 1 << 20

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would each be described
Tagged = Annotated[T, Field(discriminator="type")]


def _as_part(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[Items[Tagged[T]], BeforeValidator(_as_part)]  # typed parts, or just a text


class Fields(BaseModel):
    """An object in a request. A field that is null is absent, and 4.0 is 4."""

    model_config = ConfigDict(extra="ignore", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: Any) -> Any:
        return present(fields) if isinstance(fields, dict) else fields

    @classmethod
    def of(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
        name, context = _path(first["loc"], fields), first.get("ctx", {})
        match first["type"]:
            case "extra_forbidden":
                raise unsupported(name)
            case "union_tag_invalid":
                advice = f" as {context['tag']!r:.80}; it may be {context['expected_tags']}"
                raise unsupported(f"{name}.type", advice)
            case "value_error":
                raise Failure(400, f"{name} {context['error']}".strip(), param=name)
            case "model_type" | "model_attributes_type":
                raise Failure(400, f"{name} must be an object", param=name)
        raise Failure(400, f"{name}: {first['msg']}", param=name)


def present(fields: Json) -> Json:
    return {
        name: int(value) if type(value) is float and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }


def decoded(data: bytes | bytearray) -> Any:
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:  # each costs 30 times its bytes
        message = f"the request body has over {MAX_BRACKETS} opening brackets, the limit"
        raise Failure(413, message, "request_too_large")
    try:
        # The parser is C, and lets other threads run only when it calls a function in Python.
        return json.loads(data, parse_int=lambda t: int(t), parse_float=lambda t: float(t))
    except (ValueError, RecursionError) as error:
        raise Failure(400, f"the request body is not JSON: {error}") from None


def shallow_object(fields: Any) -> Json:
    if not isinstance(fields, dict):
        raise Failure(400, "the request body must be a JSON object")
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return fields
    raise Failure(400, f"the request body is nested more than {MAX_DEPTH} deep, the limit")


def _path(location: tuple[int | str, ...], value: Any) -> str:
    """A place as the client would write it. pydantic's also names the members of unions."""
    path, tag = "", None
    for left, step in enumerate(location, 1 - len(location)):
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
            tag = value.get("type") if isinstance(value, dict) else None
        elif step == tag:
            tag = None
        elif isinstance(value, dict) and (step in value or not left):
            path, value = f"{path}.{step!s:.80}", value.get(step)
    return path.removeprefix(".")
