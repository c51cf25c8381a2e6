"""Say which keyword of a schema llguidance refused, and where it is."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from nopal.sampling.references import pointer, resolve
from nopal.sampling.schemas import CHILDREN, MAPS, Schema, subschemas

_SEARCHED = 2000  # subschemas
# What llguidance's errors say of our grammar's source, and of options that callers cannot set.
_NOISE = re.compile(
    r"\n *\d+ \|.*|Enable '\w+' option.*|\s*while processing .*|failed to compile JSON schema: "
    r"|regex parse error:.*?error: |\n<non-verbose>.*|\s*<non-verbose/>.*",
    re.DOTALL,
)
_LIMIT = re.compile(r"fuel|too (many|big|large|complex)|exceeded|Current row has", re.IGNORECASE)


def reason(error: str, *, lines: bool = False) -> str:
    """`lines` keeps the line number, for a grammar that the caller wrote."""
    if _LIMIT.search(text := " ".join(_NOISE.sub("", error).split())):
        return "it is too large or too ambiguous"
    if "NoExtension" in text:
        return "nothing can fit it"
    if "Unimplemented keys" in text:
        return "it is not supported"
    return re.sub(r"^(?:at )?(\d+)\(\d+\): ", r"line \1: " if lines else "", _shortened(text))


def _shortened(text: str) -> str:
    """The cause comes last, after the source that it quotes."""
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"


def blame(schema: Schema, whole: str, refusal: Callable[[Schema], str]) -> str | None:
    """Try each subschema alone. `whole` is the error of them all, and `refusal` gives one's."""
    for place, node in islice(subschemas(schema), _SEARCHED):
        target = node.get("$ref")
        if "$ref" in node and resolve(schema, target) is None:
            step = (pointer(target) or [str(target)])[-1]
            if step in whole:
                return f"$ref at {place}: {target!r:.200} is not in the schema"
        if "oneOf" in node and "oneOf" in whole:
            defs: Schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            if "oneOf" in refusal({**defs, "oneOf": node["oneOf"]}):
                return f"oneOf at {place}: its alternatives may overlap; use anyOf"
        alone = {k: _shallow(k, v) for k, v in node.items() if k not in ("$ref", "oneOf")}
        if error := refusal(alone):
            for key in sorted(alone, key=lambda key: key == "type")[:64]:
                if refusal({k: v for k, v in alone.items() if k != key}) != error:
                    return f"{key} at {place}: {reason(error)}"
    return None


def _shallow(key: str, value: Any) -> Any:
    if key in MAPS and isinstance(value, dict):
        return {name: {} if isinstance(item, dict) else item for name, item in value.items()}
    if key in CHILDREN and isinstance(value, list):
        return [{} if isinstance(item, dict) else item for item in value]
    return {} if key in CHILDREN and isinstance(value, dict) else value
