"""A JSON schema as people and libraries write it, made into one that llguidance can enforce.

Each change narrows the schema or leaves it the same, so a reply always fits the original.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nopal.errors import InputError
from nopal.sampling.references import check_depth, resolve

MAX_SCHEMA_CHARACTERS = 1 << 20
# llguidance recurses on these, or takes a time that grows with their square.
MAX_PROPERTIES = 2000
MAX_ALL_PROPERTIES = 10_000
MAX_GRAMMAR_CHARACTERS = 1 << 16
MAX_BOUND = 9 * 10**18  # llguidance counts in int64, by way of a double

Schema = dict[str, Any]

MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
CHILDREN = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains"),
)
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_OF_OTHERS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]")
_DECIMAL = "^(?!^[-+.]*$)"  # how pydantic's pattern for a Decimal starts
# llguidance's own formats allow February 30, the year 0 and a 60th second, which parsers refuse.
_DATE = (
    r"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_PATTERNS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"} | {
    f"uuid{n}": rf"[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}"
    for n in range(1, 9)
}


class _Growth:
    """Bounds the work of spelling a schema out, which references can multiply."""

    def __init__(self, name: str) -> None:
        self._name, self._left = name, 2 * MAX_SCHEMA_CHARACTERS

    def add(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise InputError(f"{self._name}: the schema is too large once it is spelt out")


def read_schema(given: Any, name: str, *, validated: bool = False) -> Schema:
    """`validated` says that a class will read the reply, and so makes its sets unique."""
    schema = _plain(given, name)
    check_depth(schema, name)
    nodes = [node for _, node in subschemas(schema)]
    growth = _Growth(name)
    for node in reversed(nodes):  # the inner first, so that what is repeated has its full size
        _names(node, schema, growth)
    for node in nodes:
        _numbers(node)
        _strings(node)
        _alternatives(node, schema)
        if validated or node.get("uniqueItems") is False:
            node.pop("uniqueItems", None)
    _close(nodes, schema, growth)
    _check_sizes(schema, name)
    return schema


def _check_sizes(schema: Schema, name: str) -> None:
    total = 0
    for place, node in subschemas(schema):
        count = max(len(_of(node, "properties", dict)), len(_of(node, "required", list)))
        total += count
        if count > MAX_PROPERTIES or total > MAX_ALL_PROPERTIES:
            raise InputError(
                f"{name}: too many properties at {place}; the limit is {MAX_PROPERTIES} in one "
                f"object and {MAX_ALL_PROPERTIES} in all"
            )
        for pattern in (_of(node, "pattern", str), *_of(node, "patternProperties", dict)):
            check_grammar(pattern, f"{name}: the pattern at {place}")


def check_grammar(text: str, name: str) -> None:
    """Refuse a regex or a grammar that is too large."""
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(
            f"{name} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
        )


def subschemas(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schema and all within it, each with its place."""
    waiting: list[tuple[str, Any]] = [("#", schema)]
    for place, node in waiting:  # it grows
        if isinstance(node, list):
            waiting += ((f"{place}/{n}", item) for n, item in enumerate(node))
        elif isinstance(node, dict):
            yield place, node
            waiting += ((f"{place}/{key}", node[key]) for key in CHILDREN if key in node)
            for key in MAPS:
                waiting += ((f"{place}/{key}/{k}", v) for k, v in _of(node, key, dict).items())


def _of(node: Schema, key: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is of the wrong type: llguidance reports that."""
    return value if isinstance(value := node.get(key), kind) else kind()


def _plain(schema: Any, name: str) -> Schema:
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


def _numbers(node: Schema) -> None:
    for key in _COUNTS:
        if isinstance(value := node.get(key), float) and value.is_integer():
            node[key] = int(value)
        if key.startswith("max") and isinstance(value, int | float) and value >= 1 << 31:
            del node[key]  # no reply is that long
    for end, sign in ("Minimum", -1), ("Maximum", 1):
        for key in end.lower(), f"exclusive{end}":
            if isinstance(value := node.get(key), int | float) and sign * value > MAX_BOUND:
                node[key] = sign * MAX_BOUND


def _strings(node: Schema) -> None:
    format, pattern = _of(node, "format", str), _of(node, "pattern", str)
    if format in _FORMATS and _LOOKS_AROUND.search(pattern):
        del node["pattern"]  # zod spells the format out again
    if pattern.startswith(_DECIMAL) and "{" not in pattern:
        node["pattern"] = r"^-?\d+(\.\d+)?$"
    if format in _PATTERNS and "pattern" not in node:
        node["pattern"] = f"^{_PATTERNS[node.pop('format')]}$"
    if format not in _FORMATS:
        node.pop("format", None)


def _alternatives(node: Schema, root: Schema) -> None:
    def is_needless(branch: Any) -> bool:
        """pydantic's Decimal as a string, beside the number; zod's `undefined`."""
        decimal = isinstance(branch, dict) and _of(branch, "pattern", str).startswith(_DECIMAL)
        return bool(decimal or branch == {"not": {}})

    branches = _of(node, "anyOf", list)
    if any(map(is_needless, branches)) and not all(map(is_needless, branches)):
        node["anyOf"] = [branch for branch in branches if not is_needless(branch)]
    tag = _of(_of(node, "discriminator", dict), "propertyName", str)
    if tag and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")  # the tag tells them apart, once it must be there
        for branch in _of(node, "anyOf", list):
            if isinstance(branch, dict) and "$ref" in branch:
                branch = resolve(root, branch["$ref"])
            if isinstance(branch, dict) and tag not in (required := _of(branch, "required", list)):
                branch["required"] = [*required, tag]


def _names(node: Schema, root: Schema, growth: _Growth) -> None:
    """Say what `propertyNames` says of a map, in keywords that llguidance has."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = resolve(root, names["$ref"])
    if not isinstance(names, dict):
        return
    asks = names.keys() - {"type", "title", "description", "format"}
    if asks and ("properties" in node or "patternProperties" in node):
        return
    values = node.get("additionalProperties", True)
    if asks == {"enum"}:
        growth.add(len(json.dumps(names)) + len(json.dumps(values)) * len(_of(names, "enum", list)))
        node["properties"] = dict.fromkeys(map(str, _of(names, "enum", list)), values)
    elif asks == {"pattern"}:
        growth.add(len(_of(names, "pattern", str)))
        node["patternProperties"] = {_of(names, "pattern", str): values}
    elif asks:
        return
    if asks:
        node["additionalProperties"] = False
    del node["propertyNames"]


def _close(nodes: list[Schema], root: Schema, growth: _Growth) -> None:
    """Let an object that lists properties, and says nothing of others, have only those.

    Where several schemas describe one object, each must allow the properties of the rest, so
    the outermost is closed, on them all.
    """
    shared: set[int] = set()
    closing: list[tuple[Schema, list[Schema]]] = []
    for node in nodes:
        groups = [[node.get("$ref") and resolve(root, node["$ref"])]]
        groups += [[part] for part in _of(node, "allOf", list)]
        groups += [_of(node, key, list) for key in ("anyOf", "oneOf")]
        groups = [group for group in groups if any(group)]
        if len(groups) + any(key in node for key in ("properties", "required")) < 2:
            closing.append((node, [node]))
        else:
            members = _members(node, root)
            lists = (v for m in members for v in m.values() if isinstance(v, dict | list))
            growth.add(len(members) + 8 * sum(map(len, lists)))
            shared.update(map(id, members[1:]))
            closing.append((node, members))
    for node, members in closing:
        if id(node) in shared or any(key in m for m in members for key in _OF_OTHERS):
            continue
        if not any(isinstance(m.get("properties"), dict) for m in members):
            continue
        names = [
            k for m in members for k in (*_of(m, "properties", dict), *_of(m, "required", list))
        ]
        listed = {name: True for name in names if isinstance(name, str)}
        if len(listed) >= _of(node, "minProperties", int):
            node["properties"] = listed | _of(node, "properties", dict)
            node["additionalProperties"] = False


def _members(node: Schema, root: Schema) -> list[Schema]:
    """The node, and the schemas that apply to the same value."""
    members, seen = [node], {id(node)}
    for member in members:  # it grows
        parts = [part for key in ("allOf", "anyOf", "oneOf") for part in _of(member, key, list)]
        for part in (resolve(root, member.get("$ref")), *parts):
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                members.append(part)
    return members
