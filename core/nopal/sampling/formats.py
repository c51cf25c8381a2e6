"""Read `response_format`, in each of the shapes that clients send, as a JSON schema."""

import json
from collections.abc import Mapping
from typing import Any

from nopal.errors import InputError

MAX_SCHEMA_CHARACTERS = 1 << 20
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}

Schema = dict[str, Any]


def response_schema(response_format: Any) -> Schema | None:
    """The schema that a reply must fit, or None for free text."""
    if response_format is None:
        return None
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise InputError(
            'response_format must be a dict whose type is "text", "json_object" or "json_schema"; '
            'give a schema as {"type": "json_schema", "schema": SCHEMA}'
        )
    given = {key: value for key, value in response_format.items() if value is not None}
    known = {"type"} if kind == "text" else {"type", "json_schema", *_WRAPPER_KEYS}
    if unknown := given.keys() - known:
        raise InputError(f"response_format has an unknown key {min(map(repr, unknown))}")
    if kind == "text":
        return None
    if "schema" in given and "json_schema" in given:
        raise InputError("response_format has both schema and json_schema; give one")
    schema = given.get("schema", given.get("json_schema"))
    if "json_schema" in given and isinstance(schema, Mapping) and _is_wrapper(schema):
        schema = schema.get("schema")
    if schema is None and kind == "json_schema":
        raise InputError('response_format of type "json_schema" needs a schema')
    return plain_schema({"type": "object"} if schema is None else schema, "response_format")


def plain_schema(schema: Any, name: str) -> Schema:
    """A copy of the schema that is known to be JSON."""
    if schema is True:
        return {}
    if not isinstance(schema, Mapping):
        raise InputError(f"{name}: a schema must be a dict, not {type(schema).__name__}")
    try:
        text = json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: the schema is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"{name}: the schema is over {MAX_SCHEMA_CHARACTERS} characters")
    if "x-guidance" in schema:  # it could switch off the checks that a reply relies on
        raise InputError(f"{name}: the keyword x-guidance is not supported")
    copy: Schema = json.loads(text)
    return copy


def _is_wrapper(value: Mapping[str, Any]) -> bool:
    return "schema" in value or ("name" in value and value.keys() <= _WRAPPER_KEYS)
