"""Read `response_format`, in each of the shapes that clients send, as a grammar."""

import json
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from nopal.errors import InputError, NopalWarning
from nopal.sampling.lark import choice_grammar, value_grammar
from nopal.sampling.schemas import MAX_SCHEMA_CHARACTERS, Schema, check_grammar, read_schema
from nopal.text.tokenizer import checked_text

_NAME = "response_format"
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}
_KEYS = {
    "text": set(),
    "json_object": {"json_schema", *_WRAPPER_KEYS},
    "json_schema": {"json_schema", *_WRAPPER_KEYS},
    "regex": {"regex"},
    "choice": {"choices"},
    "grammar": {"grammar", "syntax"},
}
# These embed schemas that `read_schema` would not see, or change llguidance's options.
_DIRECTIVE = re.compile(r"%(json|lark|regex|llguidance)\s*\{(?!\s*\})")


@dataclass(frozen=True)
class Format:
    grammar: str
    spaced: bool = False  # whether a space may come first, and is then no part of the reply
    schema: Schema | None = None
    parse: Callable[[str], Any] = lambda text: None


def read_format(value: Any) -> Format | None:
    """What a reply must fit, or None for free text."""
    if value is None:
        return None
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return _of_class(value)
    kind = value.get("type") if isinstance(value, Mapping) else None
    if not isinstance(kind, str) or kind not in _KEYS:
        raise InputError(
            f"{_NAME} must be a pydantic class, or a dict whose type is one of {', '.join(_KEYS)}; "
            'give a schema as {"type": "json_schema", "schema": SCHEMA}'
        )
    given = {key: item for key, item in value.items() if item is not None}
    if unknown := given.keys() - {"type", *_KEYS[kind]}:
        raise InputError(f"{_NAME} has an unknown key {min(map(repr, unknown))}")
    if kind == "text":
        return None
    if kind == "regex":
        return Format(json.dumps({"regex": _source(given, "regex")}))
    if kind == "choice":
        return _of_choices(given.get("choices"))
    if kind == "grammar":
        return _of_grammar(_source(given, "grammar"), given.get("syntax"))
    schema = read_schema(_schema(given), _NAME)
    return Format(value_grammar(schema), True, schema, partial(_parse, json.loads))


def _schema(given: Mapping[str, Any]) -> Any:
    if "schema" in given and "json_schema" in given:
        raise InputError(f"{_NAME} has both schema and json_schema; give one")
    schema = given.get("schema", given.get("json_schema"))
    if "json_schema" in given and isinstance(schema, Mapping) and _is_wrapper(schema):
        schema = schema.get("schema")
    if schema is None and given["type"] == "json_schema":
        raise InputError(f'{_NAME} of type "json_schema" needs a schema')
    return {"type": "object"} if schema is None else schema


def _is_wrapper(value: Mapping[str, Any]) -> bool:
    return "schema" in value or ("name" in value and value.keys() <= _WRAPPER_KEYS)


def _of_class(model: Any) -> Format:
    try:
        given = model.model_json_schema()
    except Exception as error:
        raise InputError(f"{_NAME}: {model.__name__} has no JSON schema: {error}") from error
    schema = read_schema(given, _NAME, validated=True)
    return Format(value_grammar(schema), True, schema, partial(_parse, model.model_validate_json))


def _parse(parse: Callable[[str], Any], text: str) -> Any:
    """A validator may ask for more than the schema, or the text be a malformed tool call."""
    try:
        return parse(text)
    except (ValueError, RecursionError) as error:
        warnings.warn(f"reply.parsed is None: {error}", NopalWarning, stacklevel=2)
        return None


def _of_choices(choices: Any) -> Format:
    if not isinstance(choices, list | tuple) or not choices:
        raise InputError(f"{_NAME}.choices must be a list of strings, with at least one")
    if not all(checked_text(f"{_NAME}.choices[{n}]", text) for n, text in enumerate(choices)):
        raise InputError(f"{_NAME}.choices has an empty string")
    if sum(len(choice) + 1 for choice in choices) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"{_NAME}.choices has over {MAX_SCHEMA_CHARACTERS} characters")
    spaced = not any(choice.startswith(" ") for choice in choices)
    return Format(choice_grammar(choices, spaced), spaced)


def _source(given: Mapping[str, Any], key: str) -> str:
    text = checked_text(f"{_NAME}.{key}", given.get(key))
    check_grammar(text, f"{_NAME}.{key}")
    return text


def _of_grammar(text: str, syntax: Any) -> Format:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if syntax not in (None, "gbnf", "lark"):
        raise InputError(f'{_NAME}.syntax must be "gbnf" or "lark", not {syntax!r:.80}')
    if syntax == "gbnf" or (syntax is None and re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text)):
        return Format(json.dumps({"gbnf": text}))
    if found := _DIRECTIVE.search(text):
        raise InputError(f"{_NAME}: %{found[1]} is not supported in a grammar")
    return Format(json.dumps({"lark": text}))
