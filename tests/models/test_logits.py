"""Each family's logits against transformers', under every kernel set."""

import numpy as np
import pytest

import nopal
from nopal.files import ModelFile
from nopal.graph.interpreter import interpret
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from references import CASES, IDS, KEPT, stored_logits, worst_error

each_case = pytest.mark.parametrize("name", CASES)


@each_case
def test_the_stored_logits_are_those_of_transformers(name):
    pytest.importorskip("transformers")
    stored = np.concatenate(list(stored_logits(name).values()))
    assert worst_error(stored, CASES[name].transformers_logits()) < 1e-3


@each_case
def test_the_interpreter(name, tmp_path):
    with ModelFile(CASES[name].write(tmp_path / "model.gguf")) as file:
        logits = build_network(file, hooks_for(file)).logits
        for length, want in stored_logits(name).items():
            assert worst_error(interpret([logits], IDS[:length])[0][:, KEPT], want) < 1e-3


@each_case
def test_prefill_and_decode(isa, name, tmp_path):
    with nopal.load(CASES[name].write(tmp_path / "model.gguf")) as model:
        assert model.architecture == CASES[name].family
        decoding, done = model.session(), 30
        decoding.eval(IDS[:done])
        for length, want in stored_logits(name).items():
            prefilled = model.session().eval(IDS[:length], all_logits=True)
            assert worst_error(prefilled[:, KEPT], want) < 0.01  # the cache is f16
            last = [decoding.eval([token]) for token in IDS[done:length]][-1]
            np.testing.assert_array_equal(last, prefilled[-1])
            done = length
