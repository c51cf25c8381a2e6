"""What `nopal convert` writes and reports, and that a failure leaves nothing behind."""

import re
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from hf_folders import gguf_contents, random_weights, write_folder
from nopal.cli.convert import convert
from nopal.convert.pipeline import convert_folder
from nopal.errors import ModelError
from nopal.files import ModelFile

UP, GGUF_UP = "model.layers.1.mlp.up_proj.weight", "blk.1.ffn_up.weight"
CONVERT = """
import os, pathlib, resource, signal, sys
from nopal.convert.pipeline import convert_folder
def progress(label, done, total):
    if done > total // 2 and sys.argv[3] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[3] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
convert_folder(*map(pathlib.Path, sys.argv[1:3]), force=True, progress=progress)
"""


@pytest.fixture
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("source"))


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_the_report_measures_what_was_stored(folder, tmp_path, kind):
    report = convert_folder(folder, tmp_path / "out.gguf", kind)
    stored = types(report.path)
    assert stored == {tensor.name: tensor.type for tensor in report.tensors}
    assert (stored[GGUF_UP], stored["output_norm.weight"]) == (kind, "F32")
    assert stored["output.weight"] == kind.replace("Q4_0", "Q8_0")
    a, b = random_weights()[UP].astype(float), gguf_contents(report.path)[1][GGUF_UP].astype(float)
    (quality,) = (tensor for tensor in report.tensors if tensor.name == GGUF_UP)
    assert quality.mse == pytest.approx(np.mean((a - b) ** 2))
    assert quality.snr == pytest.approx(10 * np.log10(np.sum(a**2) / np.sum((a - b) ** 2)))
    cosine = np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b)
    assert quality.cosine == pytest.approx(cosine, abs=1e-10)


def test_a_tensor_under_the_floor_keeps_a_higher_precision(tmp_path):
    weights = random_weights()
    weights[UP][:, ::32] = 2  # an outlier in each block leaves four bits too few for the rest
    folder = write_folder(tmp_path / "model", weights)
    report = convert_folder(folder, tmp_path / "floor.gguf", "Q4_0")
    assert [(t.name, t.type) for t in report.tensors if t.raised] == [(GGUF_UP, "Q8_0")]
    np.testing.assert_allclose(gguf_contents(report.path)[1][GGUF_UP], weights[UP], atol=0.01)
    none = convert_folder(folder, tmp_path / "none.gguf", "Q4_0", snr_floor=0)
    assert types(none.path)[GGUF_UP] == "Q4_0"
    high = convert_folder(folder, tmp_path / "high.gguf", "Q4_0", snr_floor=60)
    assert set(types(high.path).values()) == {"F16", "F32"}


def test_odd_rows_huge_values_and_zeros_get_a_type_that_holds_them(tmp_path):
    weights = random_weights(intermediate_size=40)
    weights[UP][0, 0] = 1e8
    weights["model.layers.0.mlp.up_proj.weight"][:] = 0
    folder = write_folder(tmp_path / "model", weights, intermediate_size=40)
    stored = types(convert_folder(folder, tmp_path / "out.gguf").path)
    assert stored["blk.0.ffn_down.weight"] == "F16"
    assert (stored[GGUF_UP], stored["blk.0.ffn_up.weight"]) == ("F32", "Q8_0")


def test_memory_stays_below_one_tensor(tmp_path):
    folder = write_folder(tmp_path / "model", intermediate_size=32768, num_hidden_layers=1)
    convert_folder(folder, tmp_path / "imports.gguf", "F16")
    tracemalloc.start()
    try:
        convert_folder(folder, tmp_path / "out.gguf", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32768 * 64 * 4


def test_the_command_shows_progress_and_a_report(folder, tmp_path):
    result = CliRunner().invoke(convert, [str(folder), str(tmp_path / "a.gguf"), "--type", "q4_0"])
    assert result.exit_code == 0
    assert re.fullmatch(r"Converting \S+ to Q4_0 \(0\.4 MiB\)\n", result.stderr)
    assert "Tensors: 15 Q4_0, 5 F32, 1 Q8_0" in result.stdout
    snrs = sorted(t.snr for t in convert_folder(folder, tmp_path / "b.gguf", "Q4_0").tensors)[:16]
    for label, snr in (("mean", np.mean(snrs)), ("median", np.median(snrs)), ("worst.*", snrs[0])):
        assert re.search(rf"^{label} +\S+ +{snr:.1f} +0\.99\d+$", result.stdout, re.MULTILINE)


def test_only_force_replaces_a_file_and_never_a_source(folder, tmp_path):
    output = tmp_path / "out.gguf"
    output.write_bytes(b"precious")
    assert "--force" in str(CliRunner().invoke(convert, [str(folder), str(output)]).exception)
    assert output.read_bytes() == b"precious"
    assert CliRunner().invoke(convert, [str(folder), str(output), "--force"]).exit_code == 0
    assert output.read_bytes().startswith(b"GGUF")
    for path, message in (
        (folder / "model.safetensors", "one of the files to convert"),
        (tmp_path, "it is a folder"),
        (tmp_path / "absent" / "out.gguf", "there is no folder"),
    ):
        with pytest.raises(ModelError, match=message):
            convert_folder(folder, path, force=True)


def convert_in_a_process(folder, output, fate):
    command = [sys.executable, "-B", "-c", CONVERT, folder, output, fate]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["out.gguf", "another.gguf"])
@pytest.mark.posix
def test_a_killed_conversion_leaves_no_model_and_the_next_tidies_up(folder, tmp_path, name):
    output = tmp_path / "out.gguf"
    output.write_bytes(b"precious")
    assert convert_in_a_process(folder, output, "killed").returncode == -signal.SIGKILL
    assert output.read_bytes() == b"precious"
    (draft,) = tmp_path.glob(".*.part")
    with pytest.raises(ModelError, match="not a GGUF"):
        ModelFile(draft)
    convert_folder(folder, tmp_path / name, force=True)
    assert set(tmp_path.iterdir()) == {output, tmp_path / name}


def test_tidying_spares_a_conversion_that_is_running_and_the_users_files(folder, tmp_path):
    own = [tmp_path / name for name in ("film.part", ".nopal-notes.part")]
    for path in [*own, tmp_path / ".nopal-0123456789abcdef.part"]:
        path.touch()

    def meanwhile(label, done, total):
        if not done:
            convert_folder(folder, tmp_path / "inner.gguf")

    outer = convert_folder(folder, tmp_path / "outer.gguf", progress=meanwhile).path
    assert outer.read_bytes() == (tmp_path / "inner.gguf").read_bytes()
    assert set(tmp_path.iterdir()) == {*own, outer, tmp_path / "inner.gguf"}


@pytest.mark.posix
def test_running_out_of_room_harms_nothing(folder, tmp_path):
    output = tmp_path / "out.gguf"
    output.write_bytes(b"precious")
    errors = convert_in_a_process(folder, output, "full").stderr
    assert errors.endswith(f"ModelError: cannot write {output}: File too large\n")
    assert output.read_bytes() == b"precious"
    assert list(tmp_path.iterdir()) == [output]


def test_ctrl_c_leaves_nothing(folder, tmp_path):
    def interrupt(label, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert_folder(folder, tmp_path / "out.gguf", progress=interrupt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("force", [False, True])
def test_conversions_at_once_give_one_whole_file(folder, tmp_path, force):
    kinds, output = ["F16", "BF16", "Q8_0", "Q4_0"], tmp_path / "out.gguf"
    with ThreadPoolExecutor(4) as pool:
        runs = {k: pool.submit(convert_folder, folder, output, k, force=force) for k in kinds}
    refused = [str(run.exception()) for run in runs.values() if run.exception()]
    assert len(refused) == (0 if force else 3)
    assert all("exists" in message for message in refused)
    assert list(tmp_path.iterdir()) == [output]
    alone = convert_folder(folder, tmp_path / "alone.gguf", types(output)[GGUF_UP]).path
    assert output.read_bytes() == alone.read_bytes()
