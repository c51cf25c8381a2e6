import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import nopal
import nopal_llama
from hf_folders import write_folder, write_json
from nopal.convert.pipeline import convert_folder
from nopal.testing import tiny_model
from scripted import chatml_file, user


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return chatml_file(tmp_path_factory.mktemp("m") / "m.gguf")


@pytest.fixture
def model(path):
    with nopal.load(path, threads=1) as model:
        yield model


def test_importing_nopal_loads_no_dependency_and_every_public_name_exists():
    code = "import nopal, sys; print({'numpy', 'pluggy', 'cffi', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert [getattr(nopal, name).__name__ for name in nopal.__all__] == nopal.__all__


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threads": 0}, "threads"),
        ({"context": -1}, "context"),
        ({"kv_type": "f3"}, "kv_type"),
        ({"arch": "nobody"}, "nobody"),
        ({"plugins": "one"}, "plugins"),
        ({"overrides": 3}, "overrides"),
        ({"overrides": {"llama.block_count": 3}}, "blk.2"),
    ],
)
def test_a_failed_load_names_the_cause_and_leaves_nothing_open(path, options, cause):
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with pytest.raises(nopal.NopalError, match=cause) as caught:
        nopal.load(path, **options)
    assert len(os.listdir("/dev/fd")) <= before, caught  # noqa: PTH208


def test_a_tokenizer_needs_neither_tensors_nor_a_plugin(tmp_path):
    tiny = tiny_model("unclaimed")
    tiny.tensors.clear()
    tokenizer = nopal.load_tokenizer(tiny.write(tmp_path / "vocab.gguf"))
    assert [tokenizer.token(id) for id in tokenizer.encode("Hello")] == ["<s>", "▁Hello"]


def test_a_pickle_holds_the_path_and_the_options(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    overrides = {"llama.rope.freq_base": 50.0}
    with nopal.load(path.name, threads=1, context=99, arch=nopal_llama, overrides=overrides) as one:
        data = pickle.dumps(one)
        monkeypatch.chdir("/")
        with pickle.loads(data) as two:
            assert (len(data) < 1000, two.context) == (True, 99)
            np.testing.assert_array_equal(one.session().eval([5, 6]), two.session().eval([5, 6]))
        with pytest.raises(nopal.NopalError, match="pickle its model"):
            pickle.dumps(one.session())


def test_a_closed_model_says_so(model):
    session = model.session()
    model.close()
    for call in (
        model.session,
        lambda: model.chat(user("Hi")),
        lambda: model.embed(["Hi"]),
        lambda: model.activations("Hi"),
        lambda: session.eval([1]),
    ):
        with pytest.raises(nopal.NopalError, match="model is closed"):
            call()
    session.close()


def test_embeddings_and_activations_equal_those_of_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tiny = tiny_model("llama")
    for layer in range(2):  # with no queries, the two orders of RoPE's pairs cannot differ
        tiny.tensors[f"blk.{layer}.attn_q.weight"] *= 0
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=512, num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5, **sizes
    )
    reference = transformers.LlamaModel(config)
    names = pytest.importorskip("gguf").get_tensor_name_map(
        pytest.importorskip("gguf").MODEL_ARCH.LLAMA, 2
    )
    reference.load_state_dict(
        {
            name: torch.tensor(tiny.tensors[names.get_name(f"model.{name}", [".weight"])])
            for name in reference.state_dict()
        }
    )
    with nopal.load(tiny.write(tmp_path / "m.gguf", "F32"), threads=1) as model, torch.no_grad():
        ids = model.tokenizer.encode("Hello world")
        output = reference(torch.tensor([ids]), output_hidden_states=True)
        states = output.last_hidden_state[0].numpy()
        for pooling, pooled in [("mean", states.mean(0)), ("last", states[-1])]:
            vectors = model.embed(["Hi", "Hello world"], pooling=pooling)
            np.testing.assert_allclose(vectors[1], pooled / np.linalg.norm(pooled), atol=1e-3)
            raw = model.embed("Hello world", pooling=pooling, normalize=False)
            np.testing.assert_allclose(raw, pooled, atol=5e-3)
        found = model.activations(ids, layers=0)
        assert {layer for layer, _ in found} == {0}
        np.testing.assert_allclose(found[0, "block"], output.hidden_states[1][0], atol=5e-3)


def test_activations_end_with_the_logits(model):
    found = model.activations("Hello")
    logits = model.session().eval(model.tokenizer.encode("Hello"), all_logits=True)
    np.testing.assert_allclose(found[None, "logits"], logits, atol=1e-4)
    assert {layer for layer, _ in model.activations("Hello", layers=[-1])} == {1}


def test_bad_input_to_embed_and_activations_is_refused(model):
    assert model.embed([]).shape == (0, 64)
    for call, cause in [
        (lambda: model.embed(["Hi"], pooling="max"), "pooling"),
        (lambda: model.embed(["Hi", None]), r"texts\[1\]"),
        (lambda: model.embed(None), "texts"),
        (lambda: model.embed(["x" * 300]), "256"),
        (lambda: model.activations("Hi", layers=[2]), "layers"),
    ]:
        with pytest.raises(nopal.InputError, match=cause):
            call()


def test_tokens_that_a_checkpoint_suppresses_come_only_by_the_callers_bias(tmp_path):
    folder = write_folder(tmp_path / "model")
    write_json(folder / "generation_config.json", {"suppress_tokens": [*range(1, 352, 2), 9999]})
    model = nopal.load(convert_folder(folder, tmp_path / "m.gguf").path)
    tokens = model.generate("the", max_tokens=40, temperature=2, seed=0, logit_bias={0: -99}).tokens
    assert {token % 2 for token in tokens} == {0}
    assert model.generate("the", max_tokens=1, logit_bias={7: 99}).tokens == [7]
