"""Names, against a hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from hf_folders import gguf_contents, gguf_logits, random_weights, write_folder
from loopback_hub import TOKEN
from nopal import sources
from nopal.cli.convert import convert
from nopal.cli.listing import list_models
from nopal.cli.pull import pull
from nopal.errors import ModelError
from nopal.sources import cache, names
from nopal.testing import tiny_model
from split_files import split_gguf

LABELS = ["Q4_K_M", "Q4_K", "Q4_0", "Q4_0_4_4", "IQ4_XS", "f16", "BF16", "UD-Q4_K_XL"]
MODULES = {"Transformer": "", "Pooling": "pool", "Normalize": "2_Normalize"}
RESOLVE = "import sys, nopal.sources; nopal.sources.resolve(sys.argv[1])"


@pytest.fixture
def quants(hub):
    files = {f"Tiny-{label}.gguf": b"GGUF " + label.encode() for label in LABELS}
    hub.repos["me/quants"] = files | {"mmproj-f16.gguf": b"", "README.md": b""}


@pytest.fixture
def tensors(hub, tmp_path):
    hub.publish("me/tensors", write_folder(tmp_path / "source", shards=2))
    hub.repos["me/tensors"] |= {"consolidated.safetensors": b"", "pytorch_model.bin": b""}


def refusal(name, function=sources.resolve):
    with pytest.raises(ModelError) as caught:
        function(name)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *((f"me/quants:{label}", label) for label in LABELS),
        ("me/quants", "Q4_K_M"),
        ("me/quants:q4_k_xl", "UD-Q4_K_XL"),
        ("hf.co/me/quants:F16", "f16"),
        ("me/quants:Tiny-Q4_0.gguf", "Q4_0"),
    ],
)
def test_a_name_downloads_only_its_file(hub, quants, name, label):
    assert sources.resolve(name).read_bytes() == b"GGUF " + label.encode()
    assert hub.downloads() == [f"Tiny-{label}.gguf"]


def test_an_absent_or_ambiguous_quantization_lists_the_choices(hub, quants):
    assert "one of BF16, F16, IQ4_XS, Q4_0," in refusal("me/quants:Q2_K")
    hub.repos["me/quants"]["Other-Q4_0.gguf"] = b""
    assert "me/quants:Other-Q4_0.gguf, me/quants:Tiny-Q4_0.gguf" in refusal("me/quants:Q4_0")


@pytest.mark.parametrize(
    ("alias", "repo"),
    [
        *(
            (alias, "bartowski/Phi-3.5-mini-instruct-GGUF")
            for alias in ("phi3.5", "phi3.5:mini", "phi-3.5", "phi-3.5-mini", "Phi3.5")
        ),
        ("phi3", "bartowski/Phi-3-mini-4k-instruct-GGUF"),
        ("mistral", "bartowski/Mistral-7B-Instruct-v0.3-GGUF"),
        ("llama3.2", "bartowski/Llama-3.2-3B-Instruct-GGUF"),
    ],
)
def test_an_alias_is_its_repos_q4_k_m_unless_it_says_otherwise(hub, quants, alias, repo):
    hub.repos[repo] = hub.repos["me/quants"]
    assert sources.resolve(alias).name == "Tiny-Q4_K_M.gguf"
    assert sources.resolve(f"{alias}:Q4_0").name == "Tiny-Q4_0.gguf"


def test_a_split_model_is_fetched_whole(hub, tmp_path):
    whole = tiny_model("llama").write(tmp_path / "whole.gguf")
    shards = split_gguf(whole, tmp_path / "Tiny-F16.gguf")
    hub.repos["me/split"] = {f"F16/{shard.name}": shard.read_bytes() for shard in shards}
    path = sources.resolve("me/split:F16")
    np.testing.assert_array_equal(gguf_logits(path, [1, 5, 9]), gguf_logits(whole, [1, 5, 9]))
    path.with_name(shards[1].name).unlink()
    assert sources.resolve("me/split:F16").with_name(shards[1].name).exists()
    del hub.repos["me/split"][f"F16/{shards[1].name}"]
    assert f"lacks the shard F16/{shards[1].name}" in refusal("me/split:F16", sources.pull)


def test_safetensors_convert_once_and_then_need_no_network(hub, tensors):
    seen = []
    path = sources.resolve("me/tensors", progress=lambda *call: seen.append(call))
    assert gguf_contents(path)[0]["general.name"] == "tensors"
    assert not {"consolidated.safetensors", "pytorch_model.bin"} & set(hub.downloads())
    finished = {label for label, done, total in seen if done == total}
    assert {"Downloading model-00002-of-00002.safetensors", "Converting tensors to Q8_0"} < finished
    hub.requests.clear()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert sources.resolve("Me/Tensors", progress=pytest.fail) == path
    assert hub.requests == []


def test_a_quantization_of_safetensors_is_converted_if_it_can_be(hub, tensors):
    assert gguf_contents(sources.resolve("me/tensors:f16"))[0]["general.file_type"] == 1
    assert gguf_contents(sources.resolve("me/tensors:fp16"))[0]["general.file_type"] == 1
    assert "convert only to F16, BF16, Q8_0" in refusal("me/tensors:IQ2_XS")


@pytest.mark.posix
def test_only_pull_follows_a_new_commit(hub, tensors, tmp_path):
    first = sources.resolve("me/tensors")
    hub.repos["me/tensors"]["README.md"] = b"a commit that changes no weight"
    assert sources.pull("me/tensors") == first
    before = first.read_bytes()
    hub.publish("me/tensors", write_folder(tmp_path / "next", random_weights(seed=1)))
    assert sources.resolve("me/tensors") == first
    second = sources.pull("me/tensors")
    assert second.read_bytes() != before
    assert sources.resolve("me/tensors") == second
    assert not first.exists()


def test_a_pull_that_fails_keeps_the_model(hub, tensors):
    path = sources.resolve("me/tensors")
    hub.repos["me/tensors"]["tokenizer.json"] = b"{"
    assert "tokenizer.json is not valid JSON" in refusal("me/tensors", sources.pull)
    hub.stop()
    assert "cannot reach" in refusal("me/tensors", sources.pull)
    assert sources.resolve("me/tensors") == path


@pytest.mark.parametrize("name", ["me/tensors", "me/quants:Q4_0"])
def test_the_hubs_own_cache_is_enough_offline(hub, quants, tensors, name):
    expected = sources.resolve(name).read_bytes()
    shutil.rmtree(cache.root())
    hub.stop()
    assert sources.resolve(name).read_bytes() == expected
    assert f"cannot reach {hub.url}" in refusal("me/quants:F16")


def test_each_failure_of_the_hub_says_what_to_do(hub, quants, monkeypatch):
    assert "Check the spelling" in refusal("me/absent")
    hub.gated.add("me/quants")
    assert f"accept its terms at {hub.url}/me/quants, then log in" in refusal("me/quants")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert sources.resolve("me/quants").exists()
    for hub.status, message in ((403, "refused access"), (429, "rate limit"), (500, "try later")):
        assert message in refusal("me/other") and "network" not in refusal("me/other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal("me/other")


def test_a_repo_that_cannot_run_is_refused_before_its_weights(hub, tensors):
    hub.repos["me/tensors"]["config.json"] = b'{"model_type": "odd"}'
    assert "no plugin converts me/tensors, whose model_type is 'odd'" in refusal("me/tensors")
    hub.repos["me/pickles"] = {"config.json": b"{}", "pytorch_model.bin": b""}
    assert "save_pretrained" in refusal("me/pickles")
    assert hub.downloads() == ["config.json"]


def test_the_library_prints_nothing(hub, tensors):
    result = subprocess.run([sys.executable, "-c", RESOLVE, "me/tensors"], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_a_killed_download_is_not_taken_for_a_model(hub, monkeypatch):
    data = b"GGUF" + os.urandom(1 << 20)
    hub.repos["me/big"] = {"big.gguf": data}
    killed = threading.Event()
    hub.halfway = lambda: (child.kill(), child.wait(), killed.set())
    child = subprocess.Popen([sys.executable, "-c", RESOLVE, "me/big"])
    assert killed.wait(120)
    hub.halfway = None
    assert cache.entries() == []
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in refusal("me/big")
    assert sources.resolve("me/big").read_bytes() == data


@pytest.mark.posix
def test_a_download_that_runs_out_of_room_says_so(hub):
    hub.repos["me/big"] = {"big.gguf": bytes(1 << 20)}
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000));"
    command = [sys.executable, "-B", "-c", limit + RESOLVE, "me/big"]
    assert (
        "File too large. Make room" in subprocess.run(command, capture_output=True).stderr.decode()
    )
    assert cache.entries() == []
    assert sources.resolve("me/big").stat().st_size == 1 << 20


def test_callers_at_once_share_one_conversion(hub, tensors):
    converted = []

    def progress(label, done, total):
        if label.startswith("Converting") and done == 0:
            converted.append(label)

    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: sources.resolve("me/tensors", progress=progress), range(4)))
    assert (len(paths), len(converted)) == (1, 1)
    assert gguf_logits(paths.pop(), [1, 2]).shape == (2, 352)


def test_pull_then_list(hub, tmp_path):
    runner, repo = CliRunner(), names.aliases()["smollm2"]
    assert "No models yet" in runner.invoke(list_models).stdout
    hub.publish(repo, write_folder(tmp_path / "source"))
    pulled = runner.invoke(pull, ["smollm2"])
    path = Path(pulled.stdout.strip())
    assert "Downloading model.safetensors" in pulled.stderr
    assert runner.invoke(pull, ["smollm2"]).stderr == ""
    (listed,) = json.loads(runner.invoke(list_models, ["--json"]).stdout)["models"]
    assert "smollm2" in listed.pop("aliases")
    assert listed == {"name": repo, "bytes": path.stat().st_size, "files": [str(path)]}
    lines = runner.invoke(list_models).stdout.replace(",", "").splitlines()
    assert lines[1].split()[:4] == [repo, "0.1", "MiB", "smollm2"]
    assert any("phi-3.5 phi-3.5-mini phi3.5 " in line for line in lines)


def test_convert_takes_a_repo(hub, tensors, quants, tmp_path):
    output = tmp_path / "out.gguf"
    failed = CliRunner().invoke(convert, ["me/quants", str(output)])
    assert "a repo of GGUF files" in str(failed.exception)
    assert CliRunner().invoke(convert, ["me/tensors", str(output)]).exit_code == 0
    assert output.read_bytes() == sources.resolve("me/tensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("https://huggingface.co/me/odd/blob/main/a%20b.gguf", "a b.gguf"),
        ("https://huggingface.co/me/odd/resolve/main/old/a%20b.gguf?download=true", "old/a b.gguf"),
        ("hf.co/me/odd?show_file_info=model-small.gguf", "model-small.gguf"),
        ("http://www.huggingface.co/me/odd/tree/main/old/", "old/a b.gguf"),
        ("https://hf.co/me/odd/blob/main/x-00002-of-00002.gguf", "x-00001-of-00002.gguf"),
        ("me/odd:small", "model-small.gguf"),
        ("me/odd:model-smaller", "model-smaller.gguf"),
    ],
)
def test_an_address_or_a_word_picks_its_file(hub, name, file):
    files = ["a b", "old/a b", "model-small", "model-smaller"]
    files += ["x-00001-of-00002", "x-00002-of-00002"]
    hub.repos["me/odd"] = {f"{file}.gguf": f"{file}.gguf".encode() for file in files}
    assert sources.resolve(name).read_text() == file
    (entry,) = cache.entries()
    assert names.identify(entry.name) == names.identify(name)
    assert "name one of me/odd:a b.gguf, me/odd:model-small.gguf" in refusal("me/odd")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["tiny-fp16", "tiny-q4"], "tiny-q4"),
        (["tiny-f16", "tiny-mxfp4"], "tiny-mxfp4"),
        (["tiny-f32", "tiny-q8_0", "tiny-IQ1_S"], "tiny-q8_0"),
        (["model", "mmproj-model"], "model"),
    ],
)
def test_a_repo_without_q4_k_m_gives_the_next_best(hub, files, chosen):
    hub.repos["me/odd"] = {f"{file}.gguf": file.encode() for file in files}
    for name in ("me/odd", "hf.co/me/odd:latest", "https://huggingface.co/me/odd/tree/main"):
        assert sources.resolve(name).read_text() == chosen
    assert sources.resolve(f"{hub.url}/me/odd/blob/main/README.md").read_text() == chosen


def test_an_address_keeps_its_revision(hub):
    hub.repos |= {"me/m": {"m.gguf": b"new"}, "me/m@v1.0": {"m.gguf": b"old"}}
    assert sources.resolve("me/m").read_text() == "new"
    old = sources.resolve("https://huggingface.co/me/m/blob/v1.0/m.gguf")
    assert old.read_text() == "old"
    assert [entry.name for entry in cache.entries()] == ["me/m", "me/m@v1.0:m.gguf"]
    assert "no such branch" in refusal("me/m@v2")
    hub.stop()
    assert sources.resolve(f"me/m@{old.parent.name}") == old
    assert "cannot reach" in refusal("me/m@v2")


def test_a_sentence_transformers_repo_comes_with_its_modules(hub, tensors):
    modules = [{"type": kind, "path": path} for kind, path in MODULES.items()]
    wanted = {"modules.json": json.dumps(modules).encode(), "vocab.txt": b"[PAD]\n"}
    wanted |= {"pool/config.json": b"{}", "sentence_bert_config.json": b"{}"}
    hub.repos["me/tensors"] |= wanted | {"onnx/config.json": b"{}", "onnx/model.onnx": b""}
    folder = sources.checkpoint_folder("me/tensors")
    assert {file: (folder / file).read_bytes() for file in wanted} == wanted
    assert not (folder / "onnx").exists()
    hub.repos["me/tensors"]["modules.json"] = b"[1]"
    assert "should list modules" in refusal("me/tensors", sources.checkpoint_folder)


def test_an_adapter_is_a_path_or_a_repo(hub, tensors, tmp_path):
    peft = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    hub.repos["me/peft"] = peft | {"checkpoint-5/adapter_model.safetensors": b"", "a.bin": b""}
    hub.repos["me/lora"] = {"lora-f16.gguf": b"GGUF"}
    folder = sources.adapter_path("me/peft")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == peft
    assert sources.adapter_path("me/lora").read_bytes() == b"GGUF"
    assert sources.adapter_path(str(tmp_path)) == tmp_path
    assert "is not a LoRA adapter" in refusal("me/tensors", sources.adapter_path)
    assert "is not a file" in refusal("smollm2", sources.adapter_path)
    hub.stop()
    assert sources.adapter_path("me/peft") == folder
