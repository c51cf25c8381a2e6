"""LongRoPE's frequencies follow the sequence's length, and nothing else."""

import numpy as np
import pytest

import nopal
from nopal.engine import Engine
from nopal.files import ModelFile
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from references import CASES, IDS, KEPT, stored_logits, worst_error


@pytest.fixture
def path(tmp_path):
    return CASES["phi3-longrope"].write(tmp_path / "model.gguf")


def test_the_context_option_does_not_choose_the_frequencies(path):
    short, long = (nopal.load(path, context=n).session().eval(IDS[:10]) for n in (32, 256))
    np.testing.assert_array_equal(short, long)
    assert worst_error(long[KEPT], stored_logits("phi3-longrope")[32][9]) < 0.01


def test_crossing_the_original_context_and_coming_back(path):
    with ModelFile(path) as file:
        engine = Engine(build_network(file, hooks_for(file)))
    sequence = engine.sequence()
    for length in range(1, 37):
        crossed = sequence.eval(IDS[length - 1 : length])
    np.testing.assert_array_equal(crossed, engine.sequence().eval(IDS[:36]))

    sequence.truncate(20)
    np.testing.assert_array_equal(sequence.eval(IDS[20:22]), engine.sequence().eval(IDS[:22]))

    for length, reused in ((40, 0), (45, 40), (25, 0), (24, 23)):
        logits, count = sequence.resume(IDS[:length])
        np.testing.assert_array_equal(logits, engine.sequence().eval(IDS[:length]))
        assert count == reused


def test_pinning_the_long_frequencies(path):
    got = nopal.load(path, long_rope=True).session().eval(IDS[:10], all_logits=True)
    assert worst_error(got[:, KEPT], stored_logits("phi3-longrope")[80][:10]) < 0.01
