"""The C quantizers and the K mixes, against the gguf package's decoders and llama.cpp."""

import ctypes

import gguf
import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Type

from hf_folders import gguf_contents, random_weights, write_folder
from nopal.cli.convert import convert
from nopal.convert.mixes import choose_types
from nopal.convert.native import widen
from nopal.convert.pipeline import convert_folder, convert_gguf
from nopal.convert.quantize import column_importance, encode
from nopal.errors import ModelError
from nopal.files import ModelFile

# What each type leaves of normally distributed values, in dB, less half a decibel.
SNR = {"Q4_0": 21.2, "Q5_0": 27.3, "Q5_1": 28.7, "Q8_0": 44.9}
SNR |= {"Q4_K": 22.6, "Q5_K": 28.6, "Q6_K": 34.6}
SIZE = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 9}


def samples():
    random, shape = np.random.default_rng(0), (64, 1024)
    normal = random.standard_normal(shape)
    found = {
        "normal": normal / 50,
        "heavy tails": random.standard_t(3, shape) / 50,
        "uneven columns": normal * random.lognormal(0, 1, shape[1]),
        "off centre": normal + 1,
        "sparse": normal * (random.random(shape) < 0.2),
    }
    return {name: values.astype(np.float32) for name, values in found.items()}


def decoded(data, kind):
    return gguf.quants.dequantize(data.reshape(1, -1), Type[kind])[0].astype(np.float64)


def squared_error(values, data, kind):
    return np.sum((values.ravel() - decoded(data, kind)) ** 2)


@pytest.mark.parametrize("kind", SNR)
def test_the_bytes_decode_to_the_error_that_is_reported(kind):
    for name, values in samples().items():
        data, energy = encode(values, Type[kind])
        assert energy.noise == pytest.approx(squared_error(values, data, kind), rel=1e-6), name
        if name == "normal":
            assert 10 * np.log10(energy.signal / energy.noise) > SNR[kind]


@pytest.mark.parametrize("kind", SNR)
def test_flat_tiny_and_huge_blocks(kind):
    for value in (0, 0.25, -3):
        data, _ = encode(np.full(256, value, np.float32), Type[kind])
        np.testing.assert_allclose(decoded(data, kind), value, rtol=2e-3)
    ramp = np.linspace(-1, 1, 256, dtype=np.float32)
    for size in (1e-44, 1e-38, 1e-20):
        assert abs(decoded(encode(ramp * size, Type[kind])[0], kind)).max() < 1e-6
    for size in (1e12, 1e20, 3e38):  # too large for any half-precision scale
        energy = encode(ramp * size, Type[kind])[1]
        assert not np.isfinite(energy.noise)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q5_1", "Q8_0"])
def test_a_block_does_not_depend_on_its_neighbours(kind):
    values = samples()["normal"][0, : 11 * 32]
    apart = [encode(block, Type[kind])[0] for block in values.reshape(-1, 32)]
    np.testing.assert_array_equal(encode(values, Type[kind])[0], np.concatenate(apart))


@pytest.mark.parametrize("kind", SNR)
def test_no_more_error_than_llama_cpps_quantizer(kind):
    quantize = pytest.importorskip("llama_cpp").llama_cpp._lib.ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    for name, values in samples().items():
        ours, _ = encode(values, Type[kind])
        theirs = np.zeros_like(ours)
        quantize(Type[kind], values.ctypes.data, theirs.ctypes.data, 0, *values.shape, None)
        assert squared_error(values, ours, kind) <= squared_error(values, theirs, kind), name


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q4_K", "Q6_K"])
def test_weak_columns_are_kept_better(kind):
    values = samples()["normal"][:, : 768 if "K" in kind else 96].copy()
    values[:, 5::40] /= 4
    importance = column_importance(np.split(values, 4))
    assert importance[5::40].min() > 5 * np.median(importance)

    def weak_error(weights):
        stored = decoded(encode(values, Type[kind], weights)[0], kind).reshape(values.shape)
        return np.sum((stored - values)[:, 5::40] ** 2)

    assert weak_error(importance) < 0.9 * weak_error(None)
    assert column_importance([values * 0]).tolist() == [1] * values.shape[1]


def test_every_half_widens_as_numpy_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(widen(halves), halves.astype(np.float32))


def types(path):
    with ModelFile(path) as file:
        return {name: tensor.type.name for name, tensor in file.tensors.items()}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A folder of half-precision weights, and its F16 file."""
    place = tmp_path_factory.mktemp("sources")
    weights = {name: values.astype(np.float16) for name, values in random_weights(**SIZE).items()}
    folder = write_folder(place / "model", weights, **SIZE)
    return folder, convert_folder(folder, place / "f16.gguf", "F16").path


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q5_K_M", "Q6_K"])
def test_a_mix_has_llama_cpps_types_and_size_and_runs_there(sources, tmp_path, mix):
    llama_cpp = pytest.importorskip("llama_cpp")
    theirs, settings = tmp_path / "theirs.gguf", llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = gguf.LlamaFileType[f"MOSTLY_{mix}"], 1
    assert not llama_cpp.llama_model_quantize(bytes(sources[1]), bytes(theirs), settings)
    ours = convert_gguf(sources[1], tmp_path / "ours.gguf", mix).path
    assert types(ours) == types(theirs)
    assert ours.stat().st_size == theirs.stat().st_size

    def logits(path):
        model = llama_cpp.Llama(str(path), n_ctx=32, n_threads=1, logits_all=True, verbose=False)
        model.eval(list(range(3, 19)))
        return np.array(model.scores[:16])

    exact = logits(sources[1])
    assert np.linalg.norm(logits(ours) - exact) < 1.5 * np.linalg.norm(logits(theirs) - exact)


def test_the_source_and_the_threads_change_no_byte(sources, tmp_path):
    direct = convert_folder(sources[0], tmp_path / "direct.gguf", "Q4_K_M", threads=1).path
    arguments = [str(sources[1]), str(tmp_path / "second.gguf"), "--type", "q4_k_m", "-t", "3"]
    assert "Q4_K" in CliRunner().invoke(convert, arguments, catch_exceptions=False).stdout
    assert (tmp_path / "second.gguf").read_bytes() == direct.read_bytes()
    assert set(types(direct).values()) == {"F32", "Q4_K", "Q6_K", "Q5_0", "Q8_0"}


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
def test_other_fine_files_are_sources_and_coarse_ones_are_not(sources, tmp_path, kind):
    fine = convert_gguf(sources[1], tmp_path / "fine.gguf", kind).path
    coarse = convert_gguf(fine, tmp_path / "coarse.gguf", "Q6_K").path
    found = gguf_contents(coarse)[1]
    for name, values in gguf_contents(sources[1])[1].items():
        assert np.linalg.norm(found[name] - values) <= 0.02 * np.linalg.norm(values)
    with pytest.raises(ModelError, match=r"already quantized: \S+ is Q6_K"):
        convert_gguf(coarse, tmp_path / "again.gguf", "Q4_K_M")
    with pytest.raises(ModelError, match="one of the files to convert"):
        convert_gguf(fine, fine, "Q6_K", force=True)


def test_a_coarse_file_on_the_hub_is_refused_before_it_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("nopal.sources.resolve", None)
    result = CliRunner().invoke(convert, ["me/model:Q4_K_M", str(tmp_path / "out.gguf")])
    assert "already quantized" in str(result.exception)


def test_eight_experts_keep_their_attention_finer_and_routers_stay_exact():
    roles = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp")
    shapes = {f"blk.0.{role}.weight": (256, 256) for role in roles}
    metadata = {"general.architecture": "a", "a.block_count": 32, "a.expert_count": 8}
    found = choose_types(shapes | {"blk.0.ffn_up_exps.bias": (8, 256)}, "Q4_K_M", metadata)
    assert [kind.name for kind in found.values()] == ["Q4_K", "Q8_0", "Q8_0", "Q5_K", "F32", "F32"]
