"""A generation fed with rows that favour markers in any order, as no model would."""

import json
import random

import jsonschema
import numpy as np
import pytest

from dialects import DIALECTS, HARMONY, IM, TIDE, TOOLS, template
from scripted import chat_model, spell, user

CASES = {
    name: ((*d.markers, "<think>", "</think>"), d.shown, d.calls) for name, d in DIALECTS.items()
}
CASES["channels"] = (
    HARMONY,
    "<|channel|> functions.",
    [
        "<|channel|>",
        "analysis",
        "<|message|>",
        "<|end|>",
        "<|start|>",
        "assistant",
        "<|channel|>",
        "commentary to=functions.now",
        "<|message|>",
        "{}",
        "<|channel|>",
        "final",
        "<|message|>",
    ],
)
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]


@pytest.mark.filterwarnings("ignore:reply.parsed is None")
@pytest.mark.parametrize("case", CASES)
def test_every_reply_ends_adds_up_and_keeps_its_promises(tmp_path, case):
    markers, shown, written = CASES[case]
    model = chat_model(tmp_path, (*IM, *markers), template(shown))
    parts, rng = [*written, "<think>", "</think>", "\n", "é", "[true]", "</s>"], random.Random(case)
    for _ in range(30):
        options = {
            "tools": rng.choice([None, TOOLS, STRICT]),
            "response_format": rng.choice([None, {"type": "json_schema", "schema": SCHEMA}]),
            "think": rng.choice([None, True, False]),
            "max_tokens": rng.choice([3, 300, 300]),
        }
        forced = options["tools"] and rng.random() < 0.3
        options |= {"tool_choice": "required" if forced else None, "logprobs": True, "seed": 0}
        starts = rng.choices(range(len(parts)), k=4)
        script = iter(spell(model, *(p for n in starts for p in parts[n : n + rng.randint(1, 6)])))
        generation, pieces, seen = model._chat(user("Hi"), options), [], None
        while not generation.done:
            assert seen is None or generation.ids is not seen[0] or generation.ids[:-1] == seen[1]
            seen = generation.ids, list(generation.ids)
            row = np.zeros(model.tokenizer.vocab_size, np.float32)
            row[next(script, model.tokenizer.eos_id)] = 100
            generation.take(row)
            pieces.append(generation.piece())
        reply, pieces = generation.reply(), [*filter(None, pieces)]
        assert "".join(piece.text for piece in pieces) == reply.text
        assert "".join(piece.reasoning for piece in pieces) == reply.reasoning
        assert [token for piece in pieces for token in piece.tokens] == reply.tokens
        assert [each for piece in pieces for each in piece.logprobs] == reply.logprobs
        scored = b"".join(model.tokenizer.piece(each.token) for each in reply.logprobs)
        if not forced and options["tools"] is not STRICT:  # or else some text was not sampled
            assert "".join(scored.decode(errors="replace").split()) == "".join(reply.text.split())
        for call in reply.tool_calls:
            deltas = (d.arguments for piece in pieces for d in piece.calls if d.id == call.id)
            assert json.loads("".join(deltas)) == call.arguments
        assert len(reply.tokens) <= options["max_tokens"]
        json.dumps(reply.message, ensure_ascii=False).encode()
        if forced:
            assert reply.finish_reason in ("tool_calls", "length")
        elif (
            options["response_format"]
            and options["tools"] is not TOOLS
            and reply.finish_reason == "stop"
        ):
            jsonschema.validate(json.loads(reply.text), SCHEMA)
        for call in reply.tool_calls if forced or options["tools"] is STRICT else ():
            jsonschema.validate(call.arguments, TIDE if call.name == "tide" else {"const": {}})
