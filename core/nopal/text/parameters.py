"""What a tool's JSON schema says about its arguments, through references and alternatives."""

from collections.abc import Iterator, Mapping
from typing import Any

from nopal.sampling.references import resolve

_BRANCHES = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_MAX_INLINED = 2000  # references can multiply a schema's size
_MAX_DEPTH = 24


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def argument_types(parameters: Mapping[str, Any], key: str) -> set[str]:
    """The JSON types that an argument may have, or none if the schema does not say."""
    owners = list(_branches(parameters, parameters))
    schemas = [listed[key] for owner in owners if key in (listed := _properties(owner))]
    types: set[str] = set()
    for schema in schemas or [owner.get("additionalProperties") for owner in owners]:
        for node in _branches(schema, parameters):
            types.update(map(str, _listed(node.get("type"))))
            types.update(map(type_of, _listed(node.get("enum")) + _listed(node.get("const"))))
    return types | {"integer"} if "number" in types else types


def flattened(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The schema for a template that knows only `properties`, `items` and `type`."""
    left = _MAX_INLINED

    def flat(node: Any, open: tuple[int, ...]) -> Any:
        nonlocal left
        if not isinstance(node, dict) or len(open) > _MAX_DEPTH:
            return node
        open, node = (*open, id(node)), dict(node)
        if isinstance(target := resolve(parameters, node.get("$ref")), dict):
            del node["$ref"]
            left -= 1
            circles = left < 0 or id(target) in open
            return {"type": "object", **node} if circles else flat(target, open) | node
        for key in _BRANCHES:
            branches = [flat(each, open) for each in _listed(node.get(key))]
            some = [each for each in branches if each != {"type": "null"}]
            if len(some) == 1 and isinstance(some[0], dict) and "properties" not in node:
                del node[key]
                return some[0] | node | ({"nullable": True} if len(branches) > 1 else {})
            if branches:
                node[key] = branches
        if listed := _properties(node):
            node["properties"] = {key: flat(each, open) for key, each in listed.items()}
        if "items" in node:
            node["items"] = flat(node["items"], open)
        return node

    root: dict[str, Any] = flat(parameters, ())
    for branch in [each for key in _BRANCHES for each in _listed(root.get(key))]:
        root["properties"] = _properties(branch) | _properties(root)
    rest = {key: value for key, value in root.items() if key not in _DEFINITIONS}
    return root if "'$ref'" in repr(rest) else rest


def _branches(schema: Any, root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += (each for key in _BRANCHES for each in _listed(node.get(key)))
            waiting.append(resolve(root, node.get("$ref")))


def _properties(node: Any) -> dict[str, Any]:
    listed = node.get("properties") if isinstance(node, dict) else None
    return listed if isinstance(listed, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
