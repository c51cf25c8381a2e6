"""What `nopal bench` reports. How fast anything is belongs to the benchmarks."""

import json
import random
from itertools import count

import pytest
from click.testing import CliRunner

import nopal
from nopal.cli import main
from nopal.engine.reading import READINGS
from nopal.testing import tiny_model
from nopal.tools import measuring


@pytest.fixture
def bench(tmp_path):
    path = tiny_model("llama", context=2048).write(tmp_path / "model.gguf")
    return lambda *arguments: CliRunner().invoke(main, ["bench", str(path), "-r1", *arguments])


def test_the_default_lengths_and_the_bytes_that_a_token_reads(bench):
    report = json.loads(bench("--json", "--profile", "-n", "2").stdout)
    assert [run["context"] for run in report["runs"]] == [100, 1000]
    for run in report["runs"]:
        weights = 2 * (2 * 64 * (64 + 32 + 32 + 64 + 3 * 96) + 512 * 64)
        cache = 2 * 2 * 2 * 32 * 2 * (run["context"] + 2)  # heads of 16 are padded to 32
        per_token = run["decode_gb_per_second"] * 1e9 / run["decode_tokens_per_second"]
        assert per_token == pytest.approx(weights + cache)
        assert run["profile"]["decode"]["rope + cache + attend"] > 0


def test_the_figures_follow_from_the_clock_and_the_read_rate(bench, monkeypatch):
    monkeypatch.setattr(measuring, "perf_counter", count(step=10).__next__)  # 10 s for each look
    monkeypatch.setattr(measuring, "read_rate", lambda threads: 4e5)
    (run,) = json.loads(bench("--json", "--profile", "-p", "30", "-n", "2").stdout)["runs"]
    assert (run["prefill_tokens_per_second"], run["decode_tokens_per_second"]) == (3, 0.2)
    assert run["share_of_read_rate"] == pytest.approx(0.2 * (188_416 + 512 * 32) / 4e5)
    assert 4 < run["profile"]["decode"]["outside the stages"] < 5


def test_the_ways_to_read_are_shown_and_can_be_fixed(bench, monkeypatch):
    chosen = json.loads(bench("--json", "-p", "5").stdout)["reading"]
    assert {by_type["F16"] for by_type in chosen.values()} <= set(map(str, READINGS))
    monkeypatch.setenv("NOPAL_READ", "2, 64, 128")
    assert bench("-p", "5").stdout.count("F16 2,64,128") == 2
    monkeypatch.setenv("NOPAL_READ", "3,0,0")
    assert "NOPAL_READ is '3,0,0'" in bench().stderr


def test_the_quickest_way_is_chosen_for_each_type_despite_noise(tmp_path):
    path = tiny_model("llama", layers=6).write(tmp_path / "model.gguf", "Q8_0")
    program, noise = nopal.load(path)._engine.logits, random.Random(0)
    for size, tokens, best in ((0, 1, READINGS[3]), (1, 5, READINGS[1])):

        def in_use(op, size=size):
            way = op.linear.readings[size]
            return way.streams, way.near, way.far

        while program.reader.try_next(tokens):
            load = noise.uniform(1, 3)  # of the whole machine, during this step
            seconds = [
                (1 + i % 5) * (1 if in_use(op) == best else 1.2) for i, op in enumerate(program.ops)
            ]
            program.reader.record(tokens, [load * noise.uniform(1, 1.1) * s for s in seconds])
        assert program.reader.choices[size] == {"Q8_0": best}
        products = [
            op for op, stage in zip(program.ops, program.stages, strict=True) if stage.matrices
        ]
        assert set(map(in_use, products)) == {best}


def test_the_table_has_a_row_for_each_length_given(bench):
    lines = bench("-p", "9,5", "--profile").stdout.splitlines()
    assert [line.split()[0] for line in lines if line.count("tok/s") == 2] == ["5", "9"]
    assert sum("linear(ffn_down) + add" in line for line in lines) == 2


@pytest.mark.parametrize(("lengths", "cause"), [("3000", "3032 tokens"), ("5,x", "'x'")])
def test_a_bad_length_is_refused(bench, lengths, cause):
    result = bench("-p", lengths)
    assert result.exit_code != 0
    assert cause in result.stderr
