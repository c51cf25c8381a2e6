"""`nopal rm` deletes what Nopal downloaded or converted, and nothing else."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from commands import failure, invoke, output
from hf_folders import write_folder
from nopal import sources
from nopal.sources import cache


@pytest.fixture(autouse=True)
def quants(hub):
    hub.repos["me/m"] = {f"m-{label}.gguf": label.encode() * 2**17 for label in ("Q4_0", "Q8_0")}


def stored(*tops):
    """The bytes of each file under these folders, or by default in both caches."""
    tops = tops or (cache.root(), *Path(constants.HF_HUB_CACHE).glob("models--*"))
    return {path: path.read_bytes() for top in tops for path in top.rglob("*") if path.is_file()}


def test_one_quantization_goes_and_the_other_stays(hub):
    small, large = sources.resolve("me/m:Q4_0"), sources.resolve("me/m:Q8_0")
    blob = small.resolve()
    hub.requests.clear()
    assert "of that repo there is me/m:Q4_0, me/m:Q8_0" in failure("rm", "me/m")
    assert output("rm", "ME/M:q4_0") == "Removed ME/M:q4_0 (0.5 MiB)\n"
    assert not blob.exists()
    assert [entry.files for entry in cache.entries()] == [[large]]
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    output("rm", "me/m:Q8_0")
    assert stored() == {}
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []
    assert hub.requests == []
    assert sources.resolve("me/m:Q4_0").read_bytes() == hub.repos["me/m"]["m-Q4_0.gguf"]


def test_a_file_stays_while_another_name_uses_it():
    path = sources.resolve("me/m")
    assert sources.resolve("me/m:Q4_0") == path
    assert invoke("rm", "me/m").stderr == f"Kept {path}: me/m:Q4_0 uses it\n"
    assert path.exists()
    output("rm", "me/m:Q4_0")
    assert not path.exists()


def test_a_converted_repo_goes_with_its_safetensors_and_older_commits(hub, tmp_path):
    hub.publish("me/tensors", write_folder(tmp_path / "source"))
    sources.resolve("me/tensors")
    hub.repos["me/tensors"]["config.json"] += b"\n"
    sources.pull("me/tensors")
    output("rm", "me/tensors")
    assert stored() == {}


@pytest.mark.posix
def test_what_another_program_downloaded_stays(hub):
    theirs = Path(hf_hub_download("me/m", "m-Q4_0.gguf"))
    before = stored()
    hub.repos["me/m"]["README.md"] = b"a later commit, with the same weights"
    sources.resolve("me/m:Q8_0")
    sources.resolve("me/m:Q4_0")
    assert "no record of downloading it" in invoke("rm", "me/m:Q4_0", "me/m:Q8_0").stderr
    assert before.items() <= stored().items()
    assert {path.name for path in stored() if path.suffix == ".gguf"} == {theirs.name}
    assert cache.entries() == []


@pytest.mark.posix
def test_the_users_files_in_either_cache_stay(tmp_path):
    path = sources.resolve("me/m:Q4_0")
    (entry,) = cache.root().glob("*/entry.json")
    (own := tmp_path / "own.gguf").write_bytes(b"mine")
    path.unlink()
    path.symlink_to(own)
    mine = [own, path.with_name("notes.txt"), entry.with_name("tuned.gguf")]
    for file in mine:
        file.write_bytes(b"mine")
    output("rm", "me/m:Q4_0")
    assert [file.read_bytes() for file in mine] == [b"mine"] * 3


def test_a_folder_loses_only_its_conversion_even_once_it_is_gone(tmp_path):
    folder = write_folder(tmp_path / "tuned")
    before = stored(folder)
    assert "no conversion of it" in failure("rm", folder)
    converted = sources.resolve(folder)
    assert "no conversion of it" in failure("rm", converted)
    output("rm", folder)
    assert (stored(folder), stored()) == (before, {})
    sources.resolve(folder)
    shutil.rmtree(folder)
    output("rm", folder)
    assert stored() == {}


def test_one_bad_name_removes_nothing(tmp_path):
    sources.resolve("me/m")
    (own := tmp_path / "own.gguf").write_bytes(b"GGUF")
    before = stored()
    assert "removes only what it downloaded" in failure("rm", "me/m", own)
    assert "is not downloaded" in failure("rm", "me/m", "smollm2")
    assert (stored(), own.exists()) == (before, True)


def test_an_adapter_can_be_removed(hub):
    hub.repos["me/peft"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"w"}
    sources.adapter_path("me/peft")
    output("rm", "me/peft")
    assert stored() == {}
