"""Write grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence

from nopal.sampling.schemas import Schema
from nopal.text import ToolSyntax, marks

MAX_STRICT_CALLS = 16  # a model under a grammar may otherwise repeat a call without end
# With no free whitespace, a model that likes newlines cannot spend its reply on them.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_GAP = r"/[ \n]/?"


def value_grammar(schema: Schema) -> str:
    """One JSON value. A space may lead, since many vocabularies join it to the opening brace."""
    return f'start: " "? value\nvalue: {_rule(schema)}'


def choice_grammar(choices: Sequence[str], spaced: bool) -> str:
    space = '" "? ' * spaced
    return f"start: CHOICE\nCHOICE: {space}({' | '.join(map(_quoted, choices))})"


def call_grammar(
    syntax: ToolSyntax, schemas: Mapping[str, Schema], *, whole: bool = False, several: bool = False
) -> str:
    """A call to any one of the functions, from after the start of calls to its arguments' end.

    If `whole`, all of it. Each schema is its own root, so `$ref` works.
    """
    layout = syntax._layout
    start = f"{_GAP} call"
    if whole:
        call = f"call {_literal(layout.after)}"
        more = (
            f"({_literal(layout.again)} {call}){{0,{MAX_STRICT_CALLS - 1}}}"
            if several and layout.again
            else ""
        )
        start = rf"/[ \n]{{1,2}}/? {_literal(layout.start)} {call} {more} {_literal(layout.end)}"
    rules = [f"start: {start}", "call: " + " | ".join(f"call{n}" for n in range(len(schemas)))]
    for n, (name, schema) in enumerate(schemas.items()):
        rules += f"call{n}: {_literal(syntax._head(name))} value{n}", f"value{n}: {_rule(schema)}"
    return "\n".join(rules)


def _literal(text: str) -> str:
    """A text that has marks. Many vocabularies put a space after a control token."""
    text = " ".join(
        f"<[{r}]> {_GAP}" if isinstance(r, int) else _quoted(r) for r in marks.runs(text)
    )
    return text.removesuffix(_GAP)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON})}"
