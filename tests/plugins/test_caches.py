"""Latent, sparse and recurrent caches give the same bits however a sequence came to fill them."""

import numpy as np
import pytest

import nopal
from nopal.convert.pipeline import convert_folder
from nopal.files import ModelFile
from nopal.tools.debug.compare import compare
from tiny_transformers import IDS, build, error, outputs, save

NAMES = ["deepseek_v3", "granitemoe", "granitemoehybrid", "lfm3", "qwen3_next", "qwen4_exp_text"]
LONG = (IDS * 3)[:101]  # past a page, and not at the end of a block
REPLY = {"max_tokens": 20, "temperature": 0, "logprobs": 1, "logit_bias": {0: -100, 1: -100}}


@pytest.fixture(scope="module", params=NAMES)
def original(request):
    return build(request.param)


@pytest.fixture(scope="module")
def path(original, tmp_path_factory):
    folder = save(original, tmp_path_factory.mktemp("model"))
    return convert_folder(folder, folder / "out.gguf", "F16").path


def reply_alone(path, prompt):
    with nopal.load(path, threads=1, draft=None) as model:
        return outcome(model.generate(prompt, **REPLY))


def outcome(reply):
    return reply.tokens, reply.logprobs


def test_prefill_and_decode_give_transformers_logits(isa, original, path):
    with nopal.load(path, threads=2) as model:
        together, session = model.session().eval(IDS, all_logits=True), model.session()
        assert error(together, outputs(original)) < 0.02  # the cache is f16
        np.testing.assert_array_equal(session.eval(IDS[:7]), together[6])
        np.testing.assert_array_equal([session.eval([token]) for token in IDS[7:]], together[7:])


def test_requests_share_a_batch(path):
    prompts = [LONG, LONG[5:30], LONG[1:70]]
    with nopal.load(path, threads=3, draft=None) as model:
        replies = model.generate_batch(prompts, **REPLY)
    assert [outcome(reply) for reply in replies] == [reply_alone(path, p) for p in prompts]


def test_a_prefix_is_taken_from_the_cache(path):
    with nopal.load(path, threads=2, draft=None) as model:
        model.generate(LONG[:90], **REPLY)
        reply = model.generate(LONG, **REPLY)
    assert reply.stats.cached_tokens >= 64
    assert outcome(reply) == reply_alone(path, LONG)


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_right_and_wrong_drafts_change_nothing(path, kind, tmp_path):
    draft = convert_folder(path.parent, tmp_path / "draft.gguf", kind, snr_floor=0).path
    with nopal.load(path, threads=2, draft=draft) as model:
        reply = model.generate(LONG[:50], **REPLY)
    assert reply.stats.drafted_tokens > 0
    assert outcome(reply) == reply_alone(path, LONG[:50])


def test_a_saved_session_goes_on_where_it_stopped(path, tmp_path):
    with nopal.load(path, threads=2) as model:
        session = model.session()
        session.eval(LONG[:70])
        session.save(tmp_path / "session")
        wanted = session.eval(LONG[70:])
    with nopal.load(path, threads=1) as model:
        np.testing.assert_array_equal(
            model.load_session(tmp_path / "session").eval(LONG[70:]), wanted
        )


def test_check_agrees_with_transformers(path):
    with ModelFile(path) as file:
        result = compare(file, path.parent, tokens=40)
    assert (result.first, result.strangers) == (None, [])
    assert {(1, "attention"), (1, "block"), (None, "logits")} <= set(result.errors)
