"""The grammar of tool calls, made from the description of their syntax.

It is over bytes, and covers the calls from their first marker to their last, so a token may span
any two parts. Only a control token, which has no bytes, is named by its id.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nopal.sampling.lark import json_rule, quoted
from nopal.sampling.references import resolve
from nopal.sampling.schemas import Schema
from nopal.text import ToolSyntax, marks
from nopal.text.notations import Literals, Pattern, Tags
from nopal.text.parameters import argument_types

MAX_CALLS = 16  # a model under a grammar may otherwise repeat a call without end
_MAX_KEYS = 64
_MAX_DEPTH = 4
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", *_DEFINITIONS}
_KEY = r"/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[nrt'"\\])*'/"""
_SCALAR = {"type": ["string", "number", "boolean", "null"]}


class _InexpressibleError(Exception):
    """The notation cannot enforce the schema, so the arguments are written as JSON."""


def call_grammar(syntax: ToolSyntax, schemas: Mapping[str, Schema | None], several: bool) -> str:
    """Calls to any of these functions. One whose schema is None takes any arguments."""
    return _Writer(syntax).grammar(schemas, several)


def call_opening(syntax: ToolSyntax, names: Sequence[str]) -> list[int]:
    """The ids that all calls to these functions start with, less a last one that might have been
    longer had the model chosen it."""
    layout = syntax._layout
    head = layout.call.head[0]
    if len(names) == 1 and layout.call.head[1] == "name":
        head += syntax._name(names[0]) + layout.call.head[2]
    ids = marks.to_ids(syntax.tokenizer, layout.start + head)
    return ids[:-1] if len(ids) > 1 and not syntax.tokenizer.is_control(ids[-1]) else ids


class _Writer:
    def __init__(self, syntax: ToolSyntax) -> None:
        self._syntax, self._layout = syntax, syntax._layout
        self._rules: dict[tuple[str, str], str] = {}  # each body and its options, to its name
        self._any_value: list[str] = []
        self._root: Schema = {}

    def grammar(self, schemas: Mapping[str, Schema | None], several: bool) -> str:
        layout, loose = self._layout, self._syntax.call is None
        calls = (
            f"{self._head(layout.call, self._syntax._name(name))} {self._arguments(schema)}"
            for name, schema in schemas.items()
        )
        call = self._rule(f"({' | '.join(calls)}) {_literal(layout.call.tail)}")
        more = ""
        if several and layout.separator is not None:
            more = f"({_literal(layout.separator, loose)} {call}){{0,{MAX_CALLS - 1}}}"
        start = f"{_literal(layout.start)} {call} {more} {_literal(layout.end)}"
        rules = (f"{name}{options}: {body}" for (body, options), name in self._rules.items())
        # Left to itself, llguidance allows only one way to split a fixed text into tokens.
        options = '%llguidance {"no_forcing": true}'
        return "\n".join([options, f"start: {start}", *rules, *self._any_value])

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((body, options), f"rule{len(self._rules)}")

    def _head(self, pattern: Pattern, label: str | None, spaced: bool = True) -> str:
        """With no label, any key fits. Unless `spaced`, no space may follow."""
        terms: list[str] = []
        text, loose = pattern.head[0], self._syntax.call is None
        for field, after in zip(pattern.head[1::2], pattern.head[2::2], strict=True):
            if field == "index" or (field == "key" and label is None):
                terms += _literal(text), "/[0-9]{1,4}/" if field == "index" else _KEY
                text = after
            elif field == "any":
                text += after
            elif loose:  # a space in a name is not optional
                terms += _literal(text, loose), quoted(label or "")
                text = after
            else:
                text += (label or "") + after
        last = _literal(text, loose)
        return " ".join([*terms, last if spaced else last.removesuffix(_SPACE)])

    def _arguments(self, schema: Schema | None) -> str:
        notation, self._root = self._layout.notation, schema or {}
        try:
            if isinstance(notation, Tags):
                return self._tags(notation, schema)
            if isinstance(notation, Literals):
                return self._pairs(notation, schema, notation.brackets, notation.assign, 0)
        except _InexpressibleError:
            pass
        whole = self._rule(json_rule(schema or {"type": "object"}))
        if isinstance(notation, Literals) and notation.brackets != "{}":
            return f"{quoted(notation.brackets[0] + '**')} {whole} {quoted(notation.brackets[1])}"
        return f'{whole} "\\n"?' if isinstance(notation, Tags) else whole

    def _json(self, schema: Any) -> str:
        """A part of the root, which brings the definitions that it refers to."""
        text, schema = json.dumps(schema), {} if schema is True else schema
        defined = sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
        definitions = {
            key: self._root[key] for key in _DEFINITIONS if defined and key in self._root
        }
        inner = json.dumps(definitions)
        defined += sum(inner.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
        if not isinstance(schema, dict) or (text + inner).count('"$ref": ') > defined:
            raise _InexpressibleError
        return self._rule(json_rule(schema | definitions))

    def _plain(self, schema: Any) -> Schema:
        """The keywords that constrain, with a lone reference followed."""
        for _ in range(_MAX_DEPTH):
            if not isinstance(schema, dict):
                break
            plain = {key: value for key, value in schema.items() if key not in _NOTES}
            if plain.keys() != {"$ref"}:
                return plain
            schema = resolve(self._root, plain["$ref"])
        return {"opaque": True}

    def _properties(self, schema: Schema) -> list[tuple[str, Any, bool]]:
        """Each key, its schema and whether it is required, for an object that is no more."""
        plain = self._plain(schema)
        listed, required = plain.get("properties", {}), plain.get("required", [])
        if (
            plain.keys() - {"type", "properties", "required", "additionalProperties"}
            or plain.get("additionalProperties") is not False
            or not (isinstance(listed, dict) and isinstance(required, list))
            or len(listed) > _MAX_KEYS
            or not all(isinstance(key, str) and key in listed for key in required)
            or not all(key.replace("-", "_").replace(".", "_").isidentifier() for key in listed)
        ):
            raise _InexpressibleError
        return [(key, each, key in required) for key, each in listed.items()]

    def _string(self, schema: Any, close: str) -> str | None:
        """A string with no escapes and then `close`, if the schema is for no more than that."""
        plain = self._plain(schema)
        choices = plain.get("enum", [plain["const"]] if "const" in plain else None)
        if isinstance(choices, list) and not plain.keys() - {"type", "enum", "const"}:
            if choices and all(isinstance(choice, str) and choice for choice in choices):
                return f"({' | '.join(_literal(choice + close) for choice in choices)})"
            return None
        if plain.get("type") != "string" or plain.keys() - {"type", "minLength", "maxLength"}:
            return None
        low, high = plain.get("minLength", 0), plain.get("maxLength", "")
        if type(low) is not int or (high != "" and (type(high) is not int or high < max(low, 1))):
            return None
        first, *rest = marks.runs(close)
        if isinstance(first, int):
            return f"/(?s:.{{{max(low, 1)},{high}}})/{'' if low else '?'} {_literal(close)}"
        text = self._rule(f"/(?s:.{{{low},{high}}})/ {quoted(first)}", "[lazy]")
        if rest and first.isspace():  # then the control token ends it, not the first line break
            text = f"/(?s:.{{{low},{high}}}){json.dumps(first)[1:-1]}/"
        return f"{text} {_literal(close[len(first) :])}"

    def _tags(self, tags: Tags, schema: Schema | None) -> str:
        plain, typed = tags._patterns
        if schema is None:
            forms = (
                f"{self._head(p, None, False)} {self._string({'type': 'string'}, p.tail)}"
                for p in dict.fromkeys((plain, typed))
            )
            return f"({' | '.join(forms)}){{0,{_MAX_KEYS}}}"
        terms = []
        for key, each, required in self._properties(schema):
            types, forms_ = argument_types(schema, key), []
            other = f"{self._head(typed, key, False)} {{}} {_literal(typed.tail)}"
            if types and "string" not in types:
                forms_.append(other.replace(" {} ", f" {self._json(each)} ", 1))
            elif text := self._string(self._not_null(each), plain.tail):
                forms_.append(f"{self._head(plain, key, False)} {text}")
                forms_ += [other.replace(" {} ", ' "null" ', 1)] * ("null" in types)
            else:
                raise _InexpressibleError
            terms.append(self._rule(" | ".join(forms_)) + ("" if required else "?"))
        return " ".join(terms)

    def _not_null(self, schema: Any) -> Any:
        """The other of two alternatives, if one is null."""
        plain = self._plain(schema)
        if plain.keys() == {"anyOf"} and isinstance(plain["anyOf"], list):
            others = [each for each in plain["anyOf"] if each != {"type": "null"}]
            return others[0] if len(others) == 1 < len(plain["anyOf"]) else schema
        if plain.get("type") in (["string", "null"], ["null", "string"]) and "enum" not in plain:
            return plain | {"type": "string"}
        return schema

    def _pairs(
        self, notation: Literals, schema: Schema | None, brackets: str, assign: str, depth: int
    ) -> str:
        comma, (opening, closing) = _literal(notation.separator, True), map(quoted, brackets)
        if schema is None:
            pair = f"{_KEY} {quoted(assign)} {self._free_value(notation)}"
            return f"{opening} ({pair} ({comma} {pair})*)? {closing}"
        listed = self._properties(schema)
        if notation.sort:
            listed.sort(key=lambda item: item[0].lower())
        pairs = [
            self._rule(f"{quoted(key + assign)} {self._value(notation, each, depth)}")
            for key, each, _ in listed
        ]
        later = [
            f"({comma} {p}){'?' * (not item[2])}" for p, item in zip(pairs, listed, strict=True)
        ]
        needed = next((n for n, item in enumerate(listed) if item[2]), None)
        firsts = pairs if needed is None else pairs[: needed + 1]
        inner = " | ".join(" ".join([pair, *later[n + 1 :]]) for n, pair in enumerate(firsts))
        return f"{opening} {inner and f'({inner})' + '?' * (needed is None)} {closing}"

    def _value(self, notation: Literals, schema: Any, depth: int) -> str:
        plain, quote = self._plain(schema), notation.quote
        if (other := self._not_null(schema)) is not schema and depth < _MAX_DEPTH:
            return f'({self._value(notation, other, depth + 1)} | "null" | "None")'
        if plain == {"type": "boolean"}:
            return '("true" | "false" | "True" | "False")'
        if not quote:
            single = f" | {_SINGLE_QUOTED}" if plain == {"type": "string"} else ""
            return f"({self._json(schema)}{single})"
        if text := self._string(schema, quote):
            return f"{_literal(quote).removesuffix(_SPACE)} {text}"
        if depth < _MAX_DEPTH and plain.get("type") == "object":
            try:
                return self._rule(self._pairs(notation, schema, "{}", ":", depth + 1))
            except _InexpressibleError:
                pass
        most = plain.get("maxItems", "")
        if (
            depth < _MAX_DEPTH
            and plain.get("type") == "array"
            and plain.keys() - {"maxItems"} == {"type", "items"}
            and (most == "" or (type(most) is int and most > 1))
        ):
            item = self._rule(self._value(notation, plain["items"], depth + 1))
            comma, others = _literal(notation.separator, True), most and most - 1
            return f'"[" ({item} ({comma} {item}){{0,{others}}})? "]"'
        return self._json(schema)

    def _free_value(self, notation: Literals) -> str:
        scalar, comma = self._json(_SCALAR), _literal(", ", True)
        strings = [_SINGLE_QUOTED, self._json({"type": "string"})]
        if notation.quote:
            strings.append(self._value(notation, {"type": "string"}, 0))
        self._any_value = [
            f'any: {scalar} | "True" | "False" | "None" | {" | ".join(strings)}'
            f' | "[" (any ({comma} any)*)? "]" | "{{" (pair ({comma} pair)*)? "}}"',
            f'pair: ({_KEY} | {" | ".join(strings)}) ":" " "? any',
        ]
        return "any"


_SPACE = ' " "?'


def _literal(text: str, loose: bool = False) -> str:
    """A text that has marks. Many vocabularies put a space after a control token. If `loose`, the
    text's own spaces are optional too."""
    terms = []
    for run in marks.runs(text):
        if isinstance(run, int):
            terms.append(f"<[{run}]>{_SPACE}")
        elif loose:
            terms.append(f"{_SPACE} ".join(part and quoted(part) for part in run.split(" ")))
        else:
            terms.append(quoted(run))
    return " ".join(terms)
