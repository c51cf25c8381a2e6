"""Write grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence

from nopal.sampling.schemas import Schema

# With no free whitespace, a model that likes newlines cannot spend its reply on them.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def value_grammar(schema: Schema) -> str:
    """One JSON value. A space may lead, since many vocabularies join it to the opening brace."""
    return f'start: " "? value\nvalue: {json_rule(schema)}'


def choice_grammar(choices: Sequence[str], spaced: bool) -> str:
    space = '" "? ' * spaced
    return f"start: CHOICE\nCHOICE: {space}({' | '.join(map(quoted, choices))})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON})}"
