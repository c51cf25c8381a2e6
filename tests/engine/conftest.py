import pytest

import nopal
from decoders import KINDS, decoder


@pytest.fixture(scope="session", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def path(kind, tmp_path_factory):
    return decoder(kind).write(tmp_path_factory.mktemp("decoder") / "model.gguf", "Q8_0")


@pytest.fixture(scope="session")
def alone(path):
    """The reference: one call at a time, with no cache and no speculation."""
    with nopal.load(path, threads=1, draft=None, prefix_cache=0) as model:
        yield model


@pytest.fixture
def model(path):
    with nopal.load(path, threads=2) as loaded:
        yield loaded


@pytest.fixture
def steps(monkeypatch):
    """Fills with the segments of each step, as (position, tokens, drafts)."""
    from nopal.engine.step import Step

    seen, prepare = [], Step.prepare

    def watched(self, segments):
        seen.append(
            [(s.job.sequence.cached, s.count, len(s.job.sequence.drafts)) for s in segments]
        )
        prepare(self, segments)

    def alone(self, program, ids, sequence, **fields):
        seen.append([(sequence.cached, len(ids), 0)])
        prepare_alone(self, program, ids, sequence, **fields)

    prepare_alone = Step.prepare_alone
    monkeypatch.setattr(Step, "prepare", watched)
    monkeypatch.setattr(Step, "prepare_alone", alone)
    return seen
