from collections import Counter
from itertools import cycle

import numpy as np
import pytest

import nopal
from nopal.sampling.options import ReplySettings
from nopal.sampling.sampler import Sampler, logprob

VOCAB = 1000
LOGITS = (np.random.default_rng(0).standard_normal(VOCAB) * 3).astype(np.float32)
LOGITS.flags.writeable = False


def sampler(prompt=(), **options):
    return Sampler(ReplySettings.check(options, VOCAB), prompt)


class Sweep:
    """Evenly spaced draws, so that counts give the probabilities with no noise."""

    def __init__(self, count):
        self.random = cycle((np.arange(count) + 0.5) / count).__next__


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "temperature"),
    [
        (40, 0.95, 0.05, 0.8),
        (5, 1, 0, 1),
        (200, 0.6, 0, 3),
        (100, 1, 0.2, 0.3),
        (300, 0.9, 0, 1.5),
        (0, 1, 0, 1),
        (0, 0.8, 0, 2),
        (0, 0.99, 0.01, 0.5),
        (0, 0, 0, 1),
    ],
)
def test_probabilities_equal_those_of_transformers(top_k, top_p, min_p, temperature, monkeypatch):
    torch = pytest.importorskip("torch")
    hf = pytest.importorskip("transformers.generation.logits_process")
    scores = torch.tensor(LOGITS)[None]
    for warper in (
        hf.TopKLogitsWarper(top_k or VOCAB),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
        hf.TemperatureLogitsWarper(float(temperature)),
    ):
        scores = warper(None, scores)
    expected, draws = scores.softmax(-1)[0].numpy(), 2000
    with monkeypatch.context() as patch:
        patch.setattr("random.Random", lambda seed: Sweep(draws))
        ours = sampler(top_k=top_k, top_p=top_p, min_p=min_p, temperature=temperature)
    counts = np.bincount([ours.sample(LOGITS) for _ in range(draws)], minlength=VOCAB)
    assert not counts[expected == 0].any()
    assert np.abs(counts - expected * draws).max() < 1.01


def test_repeat_penalty_equals_that_of_transformers():
    torch = pytest.importorskip("torch")
    hf = pytest.importorskip("transformers.generation.logits_process")
    prompt, seen = [int(LOGITS.argmax()), int(LOGITS.argmin()), 7, 7, 9], []

    def watch(ids, logits):
        seen.append(logits.copy())
        return logits

    sampler([3, *prompt], repeat_penalty=1.5, repeat_last_n=5, logits_processor=watch).sample(
        LOGITS
    )
    reference = hf.RepetitionPenaltyLogitsProcessor(1.5)
    expected = reference(torch.tensor([prompt]), torch.tensor(LOGITS)[None])[0]
    np.testing.assert_allclose(seen[0], expected.numpy(), rtol=1e-6)


def test_presence_counts_once_and_frequency_each_time_in_the_reply_alone():
    logits = np.full(VOCAB, -50, np.float32)
    logits[:2] = 10, 7.5
    for options, expected in [
        ({"presence_penalty": 1}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 3}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1}, [0, 0, 0, 1, 0]),
    ]:
        ours = sampler([0] * 9, temperature=0, **options)
        assert [ours.sample(logits) for _ in expected] == expected


@pytest.mark.parametrize("top_k", [40, 0])
@pytest.mark.parametrize("temperature", [0, 1e-320, 1e-6])
def test_a_low_temperature_is_greedy(top_k, temperature):
    assert sampler(temperature=temperature, top_k=top_k).sample(LOGITS) == LOGITS.argmax()


@pytest.mark.parametrize("top_k", [40, 0])
def test_a_banned_token_is_never_drawn(top_k):
    bias = {str(token): -np.inf for token in range(2, VOCAB)}
    ours = sampler(logit_bias=bias, temperature=1e30, top_k=top_k, top_p=1, min_p=0, seed=1)
    assert Counter(ours.sample(LOGITS) for _ in range(200)).keys() == {0, 1}


def test_a_processor_sees_the_prompt_and_the_reply():
    seen = []
    ours = sampler([4, 5], logits_processor=[lambda ids, x: seen.append(ids.tolist()) or x])
    first = ours.sample(LOGITS)
    ours.sample(LOGITS)
    assert seen == [[4, 5], [4, 5, first]]


@pytest.mark.parametrize("result", [None, "x", LOGITS[1:], LOGITS * np.nan, LOGITS - np.inf])
def test_a_bad_result_of_a_processor_is_an_error(result):
    with pytest.raises(nopal.InputError, match="logits_processor"):
        sampler(logits_processor=lambda *_: result).sample(LOGITS)


def test_logprobs_are_the_log_softmax():
    expected = LOGITS - np.logaddexp.reduce(LOGITS.astype(np.float64))
    found = logprob(LOGITS, 5, 3)
    assert found.logprob == pytest.approx(expected[5], abs=1e-5)
    assert found.top == tuple(
        (i, pytest.approx(expected[i], abs=1e-5)) for i in np.argsort(-LOGITS)[:3]
    )


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 1.5, "3", True],
        "temperature": [-1, np.nan, np.inf, "hot"],
        "top_k": [-1, 0.5],
        "top_p": [1.1, -0.1],
        "min_p": [2],
        "repeat_penalty": [0, -1],
        "repeat_last_n": [-1],
        "presence_penalty": [np.nan],
        "frequency_penalty": [1e30],
        "seed": [0.5, 1 << 64],
        "stop": ["", [""], [1], 3, ["x"] * 65, "x" * 2000],
        "logit_bias": [[1], {VOCAB: 1}, {-1: 1}, {"a": 1}, {1: np.inf}, {1: "x"}],
        "logits_processor": [1, [None]],
        "logprobs": [-1, 1000, "yes"],
        "cancel": [True],
        "temprature": [1],
    }.items(),
)
def test_a_bad_option_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(nopal.InputError, match=name):
            sampler(**{name: value})
