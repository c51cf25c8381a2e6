"""LongRoPE's frequencies follow the sequence's length, and nothing else."""

import numpy as np
import pytest

import nopal
from references import CASES, IDS, KEPT, stored_logits, worst_error


@pytest.fixture
def path(tmp_path):
    return CASES["phi3-longrope"].write(tmp_path / "model.gguf")


def test_the_context_option_does_not_choose_the_frequencies(path):
    short, long = (nopal.load(path, context=n).session().eval(IDS[:10]) for n in (32, 256))
    np.testing.assert_array_equal(short, long)
    assert worst_error(long[KEPT], stored_logits("phi3-longrope")[32][9]) < 0.01


def test_crossing_the_original_context_and_coming_back(path):
    model, alone = (nopal.load(path, prefix_cache=0) for _ in range(2))
    session = model.session()
    for length in range(1, 37):
        crossed = session.eval(IDS[length - 1 : length])
    np.testing.assert_array_equal(crossed, alone.session().eval(IDS[:36]))

    for length, reused in ((20, 0), (40, 0), (45, 40), (25, 0), (24, 23)):
        reply = session.generate(IDS[:length], max_tokens=1, logprobs=5, temperature=0)
        fresh = alone.generate(IDS[:length], max_tokens=1, logprobs=5, temperature=0)
        assert (reply.logprobs, reply.stats.cached_tokens) == (fresh.logprobs, reused)
    np.testing.assert_array_equal(session.eval(IDS[24:26]), alone.session().eval(IDS[:26]))


def test_pinning_the_long_frequencies(path):
    got = nopal.load(path, long_rope=True).session().eval(IDS[:10], all_logits=True)
    assert worst_error(got[:, KEPT], stored_logits("phi3-longrope")[80][:10]) < 0.01
