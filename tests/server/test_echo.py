"""`echo`, as evaluation harnesses use it."""

import numpy as np
import pytest

from scripted import endless, saying

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions
HARNESS = {
    "model": "m",
    "temperature": 0,
    "max_tokens": 1,
    "logprobs": 1,
    "seed": 1234,
    "echo": True,
}


def likelihood(model, context, continuation):
    """From the logits themselves: the continuation's log-probability, and whether it is greedy."""
    with model.session() as session:
        rows = session.eval(context + continuation, all_logits=True)[len(context) - 1 : -1]
    rows = rows - np.logaddexp.reduce(rows.astype(np.float64), 1, keepdims=True)
    total = rows[range(len(rows)), continuation].sum()
    return pytest.approx(total, abs=1e-4), rows.argmax(1).tolist() == continuation


@pytest.mark.parametrize("ends_at_once", [False, True])
def test_a_harness_gets_the_likelihood_of_each_continuation(model, client, steer, ends_at_once):
    context = model.tokenizer.encode("Hello world")
    greedy = model.generate(context, temperature=0, max_tokens=3).tokens
    continuations = [greedy, [40, 41], [*greedy[:2], 42]]
    steer(lambda: saying(model) if ends_at_once else saying(model, "a"))
    got = client.completions.create(prompt=[context + each for each in continuations], **HARNESS)
    found = []
    for choice in got.choices:
        scores = choice.logprobs.token_logprobs[len(context) : -1]
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[len(context) : -1]]
        found.append((sum(scores), scores == best))
    assert found == [likelihood(model, context, each) for each in continuations]
    assert [is_greedy for _, is_greedy in found] == [True, False, False]


@pytest.mark.parametrize("stream", [False, True])
def test_the_text_starts_with_the_prompt_and_offsets_point_into_it(model, client, steer, stream):
    steer(lambda: saying(model, "!", "?"))
    got = client.completions.create(
        model="m", prompt="Hello é world", echo=True, logprobs=0, stream=stream
    )
    choices = [chunk.choices[0] for chunk in got] if stream else got.choices
    lists = [choice.logprobs for choice in choices if choice.logprobs]
    assert "".join(choice.text for choice in choices) == "Hello é world!?"
    tokens = [token for each in lists for token in each.tokens]
    offsets = dict(zip(tokens, (n for each in lists for n in each.text_offset), strict=True))
    assert [offsets[token] for token in ("<s>", " Hello", " world", "!", "?")] == [0, 0, 7, 13, 14]
    assert (lists[0].token_logprobs[0], lists[0].top_logprobs[0]) == (None, None)


def test_echo_needs_neither_a_reply_nor_logprobs_nor_a_second_token(model, call):
    (alone,) = call("completions", prompt=[40], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert alone["logprobs"]["token_logprobs"] == [None]
    options = {"seed": 1, "max_tokens": 3, "logit_bias": endless(model)}
    (plain,) = call("completions", prompt="Hi", echo=True, **options)["choices"]
    assert (plain["text"], plain["logprobs"]) == ("Hi" + model.generate("Hi", **options).text, None)
