"""SmolLM2-135M-Instruct: against transformers, and rearranged into a phi3 file."""

import heapq

import gguf
import numpy as np
import pytest

import nopal
from nopal.files import ModelFile
from nopal.sources import checkpoint_folder, resolve

pytestmark = pytest.mark.real_weights
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def kl_divergence(want, got):
    p, q = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (want, got))
    return (np.exp(p) * (p - q)).sum(axis=-1).mean()


def write_as_phi3(source, path):
    """The same weights: Q and K back in transformers' order, then QKV and gate|up fused."""
    writer = gguf.GGUFWriter(path, "phi3")
    for key, value in source.metadata.items():
        if key != "general.architecture":
            value = value.tolist() if isinstance(value, np.ndarray) else value
            value = list(value) if isinstance(value, tuple) else value
            writer.add_key_value(
                key.replace("llama.", "phi3."), value, gguf.GGUFValueType.get_type(value)
            )

    def rows(name):
        tensor = source.tensors[name]
        data = tensor.raw().reshape(*tensor.shape[:-1], -1)
        if ".attn_q." in name or ".attn_k." in name:
            return data.reshape(-1, 32, 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        return data

    fused = {
        "attn_q.": ("attn_qkv.", ["attn_q.", "attn_k.", "attn_v."]),
        "ffn_gate.": ("ffn_up.", ["ffn_gate.", "ffn_up."]),
    }
    for name, tensor in source.tensors.items():
        role = name.split(".")[-2] + "."
        if role not in ("attn_k.", "attn_v.", "ffn_up."):
            target, parts = fused.get(role, (role, [role]))
            data = np.concatenate([rows(name.replace(role, part)) for part in parts])
            writer.add_tensor(name.replace(role, target), data, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_the_phi3_plugin_gives_the_llama_plugins_logits_and_text(tmp_path):
    # As F16, since rounding activations to int8 would turn last-bit differences into whole steps.
    with ModelFile(resolve("smollm2:F16")) as source:
        rearranged = write_as_phi3(source, tmp_path / "phi3.gguf")
    with nopal.load("smollm2:F16") as llama, nopal.load(rearranged) as phi3:
        assert (llama.architecture, phi3.architecture) == ("llama", "phi3")
        replies = [m.chat(QUESTION, temperature=0, max_tokens=24) for m in (llama, phi3)]
        assert "Paris" in replies[0].text
        assert replies[0].tokens == replies[1].tokens
        ids = llama.chat_tokens(QUESTION) + list(replies[0].tokens)
        want, got = (m.session().eval(ids, all_logits=True) for m in (llama, phi3))
    # A score sums the same products in another order, which can flip a rounding in the f16 cache.
    assert kl_divergence(np.float64(want), np.float64(got)) < 1e-5


@pytest.fixture(scope="module")
def peers():
    """Some ids, transformers' logits for them, and llama.cpp's on our Q8_0 file."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    llama_cpp = pytest.importorskip("llama_cpp")
    ids = nopal.load_tokenizer("smollm2").encode(heapq.__about__)[:384]
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint_folder("smollm2"), dtype=torch.float32
    )
    with torch.no_grad():
        want = reference(torch.tensor([ids])).logits[0].numpy()
    peer = llama_cpp.Llama(str(resolve("smollm2")), logits_all=True, verbose=False)
    peer.eval(ids)
    return ids, want, peer.scores[: len(ids)].copy()


def test_q8_0_is_as_close_to_transformers_as_llama_cpp_is(isa, peers):
    ids, want, theirs = peers
    with nopal.load("smollm2") as model:
        ours = model.session().eval(ids, all_logits=True)
    assert kl_divergence(want, ours) <= 1.25 * kl_divergence(want, theirs)
