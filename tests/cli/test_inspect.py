import json

import gguf
import pytest

import nopal
from commands import failure, output, parsed, spawn
from nopal.files import Tensor
from nopal.testing import tiny_model


def test_tensors_and_metadata_are_those_that_gguf_reads(path):
    report, reader = parsed("inspect", path, "--full"), gguf.GGUFReader(path)
    assert report["tensors"] == [
        {
            "name": t.name,
            "shape": t.shape.tolist()[::-1],
            "type": t.tensor_type.name,
            "bytes": t.n_bytes,
        }
        for t in reader.tensors
    ]
    fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    assert report["metadata"] == fields
    assert (report["plugin"]["name"], report["problem"]) == ("llama", None)
    assert parsed("inspect", path)["metadata"]["tokenizer.ggml.tokens"]["length"] == 512


def test_memory_is_what_the_engine_takes_and_no_weight_is_read(tmp_path, monkeypatch):
    path = tiny_model("llama", head_size=32, context=2048).write(tmp_path / "m.gguf", "Q8_0")
    with nopal.load(path) as model:
        sequence = model._engine.sequence()
        model._engine.evaluate(sequence, [5] * 300)
        cache = sum(page.size for page in sequence.pages)
    monkeypatch.delattr(Tensor, "raw")
    report = parsed("inspect", path, "-c", 300)
    assert report["memory"]["kv_cache_bytes"] == cache
    assert report["memory"]["kv_bytes_per_token"] == 2 * 2 * 2 * 32 * 2  # layers, K and V, heads
    assert report["memory"]["weight_bytes"] == pytest.approx(report["tensor_bytes"], rel=0.05)
    assert (
        parsed("inspect", path, "-c", 300, "--kv-type", "q8_0")["memory"]["kv_cache_bytes"] < cache
    )
    assert "Total at 2048 tokens" in output("inspect", path)
    assert "context must be" in failure("inspect", path, "-c", 0)


def test_a_file_that_cannot_run_is_still_shown(tmp_path):
    tiny = tiny_model("novel", metadata={"odd": float("nan")})
    report = parsed("inspect", unclaimed := tiny.write(tmp_path / "a.gguf"))
    assert (report["architecture"], report["plugin"], report["memory"]) == ("novel", None, None)
    assert report["metadata"]["odd"] == "nan"
    assert "no plugin claims" in report["problem"]
    assert "blk.1.ffn_up.weight" in output("inspect", unclaimed)
    assert "no plugin claims" in failure("inspect", unclaimed, "--graph")

    tiny = tiny_model("llama")
    del tiny.tensors["blk.1.ffn_up.weight"]
    report = parsed("inspect", tiny.write(tmp_path / "b.gguf"))
    assert report["plugin"]["name"] == "llama"
    assert "lacks the tensor blk.1.ffn_up.weight" in report["problem"]


def test_overrides_are_typed(path):
    given = {"a": "3", "b": "0.5", "c": "true", "d": "x=y", "e": "str:3", "f": "float:3"}
    flags = [f"--override-kv={key}={text}" for key, text in given.items()]
    metadata = parsed("inspect", path, *flags)["metadata"]
    assert repr([metadata[key] for key in given]) == "[3, 0.5, True, 'x=y', '3', 3.0]"


@pytest.mark.parametrize("layer", [0, 1])
def test_the_graph_has_one_layers_ops_and_stages(tmp_path, layer):
    path = tiny_model("llama", layers=3).write(tmp_path / "m.gguf")
    report = parsed("inspect", path, "--graph", "--layer", layer)
    matrices = [op["details"] for op in report["ops"] if op["op"] == "linear"]
    assert len(matrices) == 7
    assert all(name.startswith(f"blk.{layer}.") for name in matrices)
    assert len(report["stages"]) == 5
    assert report["stages"][1] == "rope + cache + attend"
    assert "v1 = rms_norm(x)" in output("inspect", path, "--layer", layer)
    assert "layer must be" in failure("inspect", path, "--layer", 3)


def test_the_graph_credits_an_extension(path, third_party):
    process = spawn("inspect", path, "--graph", "--json", "--plugin", "halve", env=third_party)
    report = json.loads(process.communicate()[0])
    assert report["hooks"]["feed_forward"] == ["core", "halve"]
    assert "halve" not in report["hooks"]["attention"]
    assert "chat_template" in report["hooks"]
    assert "scale" in [op["op"] for op in report["ops"]]


def test_list_archs_shows_extensions_and_failures(third_party):
    table, data = (spawn("list-archs", *flag, env=third_party) for flag in ([], ["--json"]))
    rows = [line.split(None, 3) for line in table.communicate()[0].decode().splitlines()]
    assert ["halve", "extras", "1.2", "Halve the FFN."] in rows
    assert any(row[:3] == ["broken", "extras", "1.2"] and "no luck" in row[3] for row in rows)
    found = {p["name"]: p for p in json.loads(data.communicate()[0])["architectures"]}
    assert "no luck" in found["broken"]["error"]
    assert (found["mistral"]["extends"], found["mistral"]["error"]) == ("llama", None)
    assert (found["phi3"]["package"], found["phi3"]["version"]) == ("nopal", nopal.__version__)
