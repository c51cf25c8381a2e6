"""Well-formed files that try to exhaust the host, or to turn bad weights into text."""

import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest

import nopal
import raw_gguf as raw
from children import linux_only, python
from nopal.files import ModelFile
from nopal.testing import tiny_model

ABSURD = [
    *((key, 2**31) for key in ("block_count", "embedding_length", "feed_forward_length")),
    *((f"attention.{key}", n) for key in ("head_count", "head_count_kv") for n in (0, 1024, 2**40)),
    ("block_count", 1024),
    ("embedding_length", 2**20),
    ("context_length", 0),
    ("attention.key_length", 2**20),
    ("attention.sliding_window", -1),
    ("attention.layer_norm_rms_epsilon", float("nan")),
    ("rope.dimension_count", 2**31),
    ("rope.dimension_count", 512),
    ("rope.freq_base", 0.0),
    ("rope.freq_base", float("inf")),
    ("rope.scaling.factor", 1e-40),
]


def strings(count, item):
    return raw.array(8, count, raw.text(item) * count)


@linux_only
def test_hostile_files_are_refused_within_200_mb(tmp_path):
    for index, (key, value) in enumerate(ABSURD):
        model = tiny_model("llama")
        model.metadata["{arch}." + key] = value
        model.write(tmp_path / f"shape-{index}.gguf")
    wide = "🦙".encode()
    for name, (kind, data) in {
        "wide-strings": (9, lambda: strings(1_199_000, wide + b"a" * 16)),
        "wide-string": (8, lambda: raw.text(b"\xff" * (23 << 20) + wide)),
        "numbers": (9, lambda: raw.array(0, 49 << 20, bytes(49 << 20))),
    }.items():
        (tmp_path / f"header-{name}.gguf").write_bytes(raw.file([raw.key("k", kind, data())]))
    code = """
        from pathlib import Path
        from nopal.cli import main
        def refuses(call):
            try:
                call(path)
            except nopal.NopalError as error:
                return str(error)
        for path in Path(sys.argv[1]).iterdir():
            assert refuses(nopal.load), path
            if path.name.startswith("header"):
                assert "the limit" in refuses(nopal.load_tokenizer), path
            try:
                sys.argv = ["nopal", "inspect", str(path)]
                main()
            except SystemExit as exit:
                assert exit.code or not path.name.startswith("header"), path
        print(status("VmHWM"))
    """
    assert int(python(code, tmp_path).split()[-1]) * 1024 < 200e6


def test_a_huge_context_or_window_costs_nothing(tmp_path):
    plain = tiny_model("llama").write(tmp_path / "plain.gguf")
    huge = {"llama.context_length": 2**62, "llama.attention.sliding_window": 2**62}
    with nopal.load(plain) as model, nopal.load(plain, overrides=huge) as other:
        assert np.array_equal(model.session().eval([1, 5]), other.session().eval([1, 5]))


# Where a block keeps a 16-bit float that its values are multiplied by.
SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
SCALE_AT |= dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"), 0)
SCALE_AT |= dict.fromkeys(("IQ4_NL", "IQ4_XS", "F16", "BF16", "F32"), 0)


def as_bytes(value, kind):
    if kind in ("F32", "BF16"):
        return np.float32(value).tobytes()[2 * (kind == "BF16") :]
    return np.float16(value).tobytes()


def write_in_type(path, kind, monkeypatch):
    """The `gguf` package cannot quantize to every type, so those get random blocks."""
    quantize = gguf.quants.quantize

    def any_type(values, code):
        if code.name in ("F32", "F16", "BF16"):
            return quantize(values, code)
        count, size = gguf.GGML_QUANT_SIZES[code]
        blocks = np.random.default_rng(0).integers(0, 256, (values.size // count, size), np.uint8)
        for at in (SCALE_AT[kind], SCALE_AT[kind] + 2)[: 1 if kind in ("Q3_K", "Q6_K") else 2]:
            blocks[:, at : at + 2] = np.frombuffer(as_bytes(1e-4, kind), np.uint8)
        return blocks.reshape(len(values), -1)

    monkeypatch.setattr(gguf.quants, "quantize", any_type)
    return tiny_model("llama", layers=1, hidden=256, ffn=256).write(path, kind)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", SCALE_AT)
def test_one_weight_that_is_not_finite_is_an_error(tmp_path, monkeypatch, kind, kv_type):
    path = write_in_type(tmp_path / "m.gguf", kind, monkeypatch)
    clean, random, missed = path.read_bytes(), np.random.default_rng(1), []
    with nopal.load(path, kv_type=kv_type) as model:
        assert np.isfinite(model.session().eval([1, 7, 300])).all()
    with ModelFile(path) as file:
        tensors = list(file.tensors.values())
    for turn, tensor in enumerate(tensors):
        value = (np.nan, np.inf, -np.inf)[(turn + len(kind) + len(kv_type)) % 3]
        row = 7 if tensor.name == "token_embd.weight" else random.integers(tensor.shape[0])
        part, size = tensor.rows(row, row + 1), gguf.GGML_QUANT_SIZES[tensor.type][1]
        at = part._offset + size * random.integers(part.nbytes // size) + SCALE_AT[tensor.type.name]
        bad = as_bytes(value, tensor.type.name)
        path.write_bytes(clean[:at] + bad + clean[at + len(bad) :])
        try:
            with nopal.load(path, threads=1, kv_type=kv_type) as model:
                model.generate([1, 7, 300], max_tokens=1)
            missed.append((tensor.name, value))
        except nopal.ModelError as error:
            assert "NaN or infinite" in str(error)
    assert not missed


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_session_recovers_from_a_token_that_gives_nan(tmp_path, kv_type):
    tiny = tiny_model("llama")
    tiny.tensors["token_embd.weight"][9] = np.nan
    with nopal.load(tiny.write(tmp_path / "m.gguf"), kv_type=kv_type) as model:
        session = model.session()
        session.eval([1, 5])
        with pytest.raises(nopal.ModelError, match="NaN"):
            session.eval([6, 7, 9, 9, 9])
        assert np.array_equal(session.eval([6]), model.session().eval([1, 5, 6]))


@pytest.mark.parametrize("token", [-1, 512, 2**31, 2**64, 1.0, None])
def test_a_bad_token_id_is_refused(tmp_path, token):
    with nopal.load(tiny_model("llama").write(tmp_path / "m.gguf")) as model:
        for call in (model.session().eval, model.generate, lambda ids: model.embed([ids])):
            with pytest.raises(nopal.InputError, match="token id"):
                call([1, token])


@pytest.mark.filterwarnings("ignore::nopal.NopalWarning")
def test_a_short_fuzzing_run_finds_no_fault(tmp_path):
    fuzzer = runpy.run_path(str(Path(__file__).parents[2] / "tools/fuzz_gguf.py"))
    mutator, path, outcomes = fuzzer["Mutator"](0), tmp_path / "m.gguf", set()
    for _ in range(60):
        path.write_bytes(mutator.file())
        outcomes.add(fuzzer["exercise"](path))
    assert outcomes >= {"ran", "refused"}
