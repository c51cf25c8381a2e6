import numpy as np
import pytest

import nopal
from nopal.testing import tiny_model


def logits(path, **options):
    with nopal.load(path, **options) as model:
        return model.session().eval(list(range(300, 340)), all_logits=True)


@pytest.fixture(params=["llama", "phi3"])  # they pair RoPE's values differently
def files(request, tmp_path):
    """One model twice: plain, and with the keys that ask for linear scaling by 2."""
    keys = {"{arch}.rope.scaling.type": "linear", "{arch}.rope.scaling.factor": 2.0}
    return (
        tiny_model(request.param).write(tmp_path / "plain.gguf"),
        tiny_model(request.param, metadata=keys).write(tmp_path / "scaled.gguf"),
    )


def test_it_equals_linear_scaling(files):
    plain, scaled = files
    np.testing.assert_array_equal(logits(plain, plugins=["stretch"]), logits(scaled))


def test_it_is_off_unless_it_is_named(files):
    plain, _ = files
    before = logits(plain)
    assert np.abs(logits(plain, plugins=["stretch"]) - before).max() > 0.1
    np.testing.assert_array_equal(logits(plain), before)
