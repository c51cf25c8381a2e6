"""Each check of the conformance suite fails for a plugin with the fault that it looks for."""

import ctypes
from types import SimpleNamespace

import pytest

from nopal import testing
from nopal.plugin import Architecture, hookimpl, ops
from nopal.plugin.text import ChatTemplate, Marker

CHECKS = [name for name in vars(testing.Conformance) if name.startswith("test_")]


def suite(*extra_tensors, **hooks):
    class Suite(testing.Conformance):
        arch = "llama"
        plugins = (SimpleNamespace(**hooks),) if hooks else ()

        def model(self):
            model = testing.tiny_model("llama", layers=1, control_tokens=["<go>", "<halt>"])
            for name in extra_tensors:
                model.add(name, 64)
            return model

    return Suite()


def with_format(format):
    return suite(chat_template=hookimpl(lambda tokenizer: ChatTemplate(tokenizer, format)))


def turns(messages, tools, end="</s>"):
    for message in messages:
        yield from (Marker("<go>"), message.content, Marker(end))


@pytest.mark.parametrize("check", CHECKS)
def test_the_plugin_that_the_faults_are_added_to_passes(check, tmp_path):
    getattr(with_format(turns), check)(tmp_path)


@pytest.mark.parametrize(
    ("answer", "problem"), [(False, "does not claim its own"), (True, "claims any architecture")]
)
def test_claiming_nothing_or_everything(answer, problem, tmp_path):
    faulty = suite()
    faulty.arch = SimpleNamespace(
        architecture=hookimpl(lambda: Architecture("cholla", "")), claims=hookimpl(lambda: answer)
    )
    with pytest.raises(AssertionError, match=problem):
        faulty.test_it_claims_its_own_file_and_no_other(tmp_path)


def test_a_file_that_another_plugin_takes(tmp_path):
    faulty = suite()
    faulty.model = lambda: testing.tiny_model("llama", control_tokens=["[INST]", "[/INST]"])
    with pytest.raises(AssertionError, match="'mistral' takes the file"):
        faulty.test_it_claims_its_own_file_and_no_other(tmp_path)


def test_a_native_op_that_differs_from_its_numpy_form(tmp_path):
    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
    def zeros(row):  # `output` is the first field of a nopal_row
        ctypes.memset(row[0], 0, 64 * 4)

    @hookimpl(wrapper=True)
    def feed_forward():
        return ops.custom(lambda x: x, (yield), native=zeros)

    with pytest.raises(AssertionError, match=r"native and numpy differ .*\(0, 'feed_forward'\)"):
        suite(feed_forward=feed_forward).test_native_equals_numpy(tmp_path)


def test_an_op_that_mixes_tokens(tmp_path):
    @hookimpl(wrapper=True)
    def feed_forward():
        return ops.custom(lambda x: x - x.mean(0), (yield))

    with pytest.raises(AssertionError, match=r"prefill and decode differ .* at token 2"):
        suite(feed_forward=feed_forward).test_prefill_equals_decode(tmp_path)


def test_a_tensor_that_no_hook_asks_for(tmp_path):
    with pytest.raises(AssertionError, match=r"does not use.*gain\.weight"):
        suite("gain.weight").test_every_tensor_is_used(tmp_path)


def test_a_tensor_whose_result_is_dropped(tmp_path):
    @hookimpl(wrapper=True)
    def feed_forward(layer):
        result = yield
        layer.norm(result, "gain")
        return result

    with pytest.raises(AssertionError, match=r"gain\.weight have no effect"):
        suite("gain.weight", feed_forward=feed_forward).test_every_tensor_is_used(tmp_path)


def test_a_tensor_that_is_ignored_on_purpose_passes(tmp_path):
    ignoring = suite("gain.weight", embed=hookimpl(lambda model: model.ignore("gain")))
    ignoring.test_every_tensor_is_used(tmp_path)


def forgeable(messages, tools):
    for message in messages:
        yield from (Marker(w) if w == "<go>" else w for w in message.content.split())
        yield Marker("<go>")


@pytest.mark.parametrize(
    ("format", "problem"),
    [
        (lambda messages, tools: turns(messages[1:], tools), "system's 'Zero' is not once"),
        (lambda messages, tools: turns(messages[::-1], tools), "out of order"),
        (lambda *given: [Marker("<s>"), Marker("<s>"), *turns(*given)], "BOS is doubled"),
        (forgeable, "became a control token"),
    ],
)
def test_a_faulty_format(format, problem, tmp_path):
    with pytest.raises(AssertionError, match=problem):
        with_format(format).test_the_template_holds(tmp_path)


def test_a_prompt_other_than_the_stated_one(tmp_path):
    faulty = with_format(turns)
    faulty.prompt = "<s>Zero One Two Three"
    with pytest.raises(AssertionError, match="the prompt is '<s><go>"):
        faulty.test_the_template_holds(tmp_path)


def test_a_reply_that_nothing_would_stop(tmp_path):
    faulty = with_format(lambda messages, tools: turns(messages, tools, end="<halt>"))
    with pytest.raises(AssertionError, match="no end token follows the reply"):
        faulty.test_the_end_tokens_hold(tmp_path)


def test_a_stated_end_token_that_is_none(tmp_path):
    faulty = with_format(turns)
    faulty.end_tokens = ["<halt>"]
    with pytest.raises(AssertionError, match="'<halt>' is not an end token"):
        faulty.test_the_end_tokens_hold(tmp_path)
