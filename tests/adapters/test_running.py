"""Adapters on a loaded model: PEFT's logits, in one batch, with prefixes of their own."""

import pickle

import gguf
import numpy as np
import pytest

import nopal
from decoders import decoder, ids, options, outcome
from nopal.engine.step import Step
from streams import begin
from tiny_transformers import IDS, build, error, outputs, save


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_5_text"])
def test_an_adapter_gives_pefts_logits(family, tmp_path):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from nopal.convert.pipeline import convert_folder

    reference = build(family)
    base = convert_folder(save(reference, tmp_path / "base"), tmp_path / "base.gguf", "F16").path
    config = peft.LoraConfig(r=4, lora_alpha=6, use_rslora=True, target_modules="all-linear")
    tuned = peft.get_peft_model(reference, config)
    for key, values in tuned.named_parameters():
        if "lora_B" in key:
            values.data = torch.randn_like(values) / 16
    tuned.save_pretrained(tmp_path / "adapter")
    expected = outputs(tuned.eval())
    for lora, least, most in ((None, 0.1, np.inf), (tmp_path / "adapter", 0, 0.01)):
        found = nopal.load(base, lora=lora).session().eval(IDS, all_logits=True)
        assert least <= error(found, expected) < most


def write_adapter(path, seed, rank=3, gain=1.0):
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_string("general.type", "adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", gain * rank)
    shapes = {"blk.0.attn_v": (32, 64), "blk.0.ffn_gate": (96, 64), "blk.1.ffn_down": (64, 96)}
    for name, (rows, columns) in shapes.items():
        for half, shape in (("a", (rank, columns)), ("b", (rows, rank))):
            writer.add_tensor(f"{name}.weight.lora_{half}", np.float32(rng.normal(0, 0.2, shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return decoder("plain").write(tmp_path / "m.gguf", "Q8_0")


def test_adapters_share_steps_but_never_prefixes(isa, path, tmp_path, monkeypatch):
    adapters = [
        None,
        write_adapter(tmp_path / "a.gguf", 1),
        write_adapter(tmp_path / "b.gguf", 2, 17),
    ]
    expected = [outcome(nopal.load(path, lora=a).generate(ids(80), **options())) for a in adapters]
    assert len({repr(each) for each in expected}) == 3
    base, widths, start = nopal.load(path), [], Step.prepare
    monkeypatch.setattr(Step, "prepare", lambda s, *a: widths.append(len(a[0])) or start(s, *a))
    models = [base, *map(base.with_lora, adapters[1:])]
    for cached in (0, 79):
        streams = [model.generate(ids(80), stream=True, **options()) for model in models]
        begin(*streams)
        for stream, solo in zip(streams, expected, strict=True):
            list(stream)
            assert (outcome(stream.reply), stream.reply.stats.cached_tokens) == (solo, cached)
    assert max(widths) == 3


def test_scale_closing_and_pickling(path, tmp_path):
    def logits(model):
        return model.session().eval(ids(9))

    base, adapter = nopal.load(path), write_adapter(tmp_path / "a.gguf", 1)
    halved = base.with_lora(adapter, scale=0.5)
    expected = logits(nopal.load(path, lora=write_adapter(tmp_path / "b.gguf", 1, gain=0.5)))
    np.testing.assert_array_equal(logits(halved), expected)
    np.testing.assert_array_equal(logits(pickle.loads(pickle.dumps(halved))), expected)
    np.testing.assert_array_equal(logits(base.with_lora(adapter, scale=0)), logits(base))
    halved.close()
    other = base.with_lora(adapter)
    assert (halved.closed, other.closed, base.closed) == (True, False, False)
    base.close()
    assert other.closed
