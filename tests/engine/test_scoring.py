import tracemalloc

import numpy as np
import pytest

import nopal
from decoders import decoder, ids


def test_scores_are_those_of_one_pass_and_the_prompt_is_evaluated_once(path, alone, steps):
    prompt, greedy = ids(150), alone.generate(ids(150), max_tokens=3, temperature=0).tokens
    endings = [ids(1, 1), ids(70, 2), greedy]
    steps.clear()
    with nopal.load(path, prefix_cache=0) as model:
        scores = model.score(prompt, endings, top=2)
    assert sum(count for step in steps for _, count, _ in step) == 150 + 0 + 69 + 2
    for ending, score in zip(endings, scores, strict=True):
        logits = np.float64(alone.session().eval(prompt + ending, all_logits=True)[149:-1])
        expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        np.testing.assert_allclose(score.logprobs, expected[range(len(ending)), ending], atol=1e-5)
        assert score.logprob == pytest.approx(sum(score.logprobs))
        assert [top[0][0] for top in score.top] == expected.argmax(1).tolist()
        assert (score.tokens, score.is_greedy) == (ending, ending is greedy)


@pytest.fixture
def plain(tmp_path):
    with nopal.load(decoder("plain", context=8192).write(tmp_path / "m.gguf")) as model:
        yield model


def test_a_text_goes_on_from_the_prompt_with_no_space_or_bos_added(plain):
    spaced, joined = plain.score("my name", [" is", "ing"])
    assert [list(map(plain.tokenizer.token, s.tokens)) for s in (spaced, joined)] == [
        ["▁is"],
        ["ing"],
    ]


def test_memory_does_not_grow_with_tokens_times_vocabulary(plain):
    tracemalloc.start()
    plain.score([5], [ids(4000)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, plain._engine.scheduler.step._workspace.nbytes) < 4000 * 512 * 4 / 4


def test_a_bad_continuation_is_named(plain):
    with pytest.raises(nopal.InputError, match=r"continuations\[1\]: .* empty"):
        plain.score("Hi", ["a", ""])
    with pytest.raises(nopal.ContextError, match=r"continuations\[0\]"):
        plain.score(ids(8000), [ids(500)])
    with pytest.raises(nopal.InputError, match="must be a list"):
        plain.score("Hi", "there")
