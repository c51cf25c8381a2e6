"""With real vocabularies, a call's grammar allows every way to spell a valid call."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nopal
import vocabularies
from dialects import TIDE
from nopal.plugin.text import Literals, Tags, ToolSyntax
from nopal.sampling.calls import call_grammar
from nopal.sampling.grammar import Grammars
from nopal.sampling.schemas import read_schema
from nopal.text import marks
from nopal.text.messages import ToolCall

SYNTAXES = {
    "json": {"marker": "<tool_call>", "end_marker": "</tool_call>"},
    "array": {"marker": "[TOOL_CALLS]", "array": True},
    "name first": {"call": "[TOOL_CALLS]{name}[ARGS]{arguments}"},
    "python": {
        "marker": "[",
        "end_marker": "]",
        "call": "{name}{arguments}",
        "separator": ", ",
        "notation": Literals(),
    },
    "tags": {
        "call": "<function={name}>\n{arguments}</function>",
        "notation": Tags("<parameter={key}>\n{value}\n</parameter>\n"),
    },
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
SCHEMAS = {"tide": TIDE, "note": NOTE}
TIDES = st.builds(
    lambda *values: ToolCall("tide", dict(zip(TIDE["properties"], values, strict=True)), ""),
    st.text("ab1", max_size=4),
    st.integers(0, 9),
    st.booleans(),
    st.lists(st.sampled_from(["a'b", "é"]), max_size=2),
)
NOTES = st.text('ab "}]),\\é🌵', max_size=8).map(lambda text: ToolCall("note", {"text": text}, ""))


@pytest.fixture(scope="module", params=["v3", "tekken"])
def vocabulary(request, tmp_path_factory):
    pytest.importorskip("mistral_common")
    path = tmp_path_factory.mktemp("v") / "v.gguf"
    tokenizer = nopal.load_tokenizer(
        vocabularies.write(path, vocabularies.mistral_keys(request.param))
    )
    plain = (id for id in range(tokenizer.vocab_size) if not tokenizer.is_control(id))
    pieces = {tokenizer.piece(id): id for id in plain}
    return tokenizer, pieces, Grammars(tokenizer, [tokenizer.eos_id], tokenizer.vocab_size)


@pytest.mark.parametrize("name", SYNTAXES)
@settings(max_examples=8)
@given(calls=st.lists(TIDES | NOTES, min_size=1, max_size=2), random=st.randoms())
def test_every_token_that_fits_the_rest_of_a_call_is_allowed(vocabulary, name, calls, random):
    tokenizer, pieces, grammars = vocabulary
    syntax = ToolSyntax(tokenizer, **SYNTAXES[name])
    schemas = {tool: read_schema(schema, tool) for tool, schema in SCHEMAS.items()}
    constraint = grammars.constraint(call_grammar(syntax, schemas, True), "tools", {})
    allowed = functools.partial(constraint.mask, np.zeros(tokenizer.vocab_size, np.float32))
    for run in marks.runs(syntax._write(calls)):
        rest = run.encode() if isinstance(run, str) else b""
        if isinstance(run, int):
            assert allowed()[run] == 0
            constraint.accept(run)
        while rest:
            fitting = [pieces[rest[:n]] for n in range(1, len(rest) + 1) if rest[:n] in pieces]
            assert (allowed()[fitting] == 0).all(), (rest, fitting)
            constraint.accept(token := random.choice(fitting))
            rest = rest[len(tokenizer.piece(token)) :]
    assert constraint.complete or allowed()[tokenizer.eos_id] == 0
