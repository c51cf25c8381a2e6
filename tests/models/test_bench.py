"""What `nopal bench` reports. How fast anything is belongs to the benchmarks."""

import json

import pytest
from click.testing import CliRunner

from nopal.cli import main
from nopal.testing import tiny_model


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
        assert run["share_of_read_rate"] * report["read_gb_per_second"] == pytest.approx(
            run["decode_gb_per_second"]
        )
        stages = run["profile"]["decode"]
        assert sum(stages.values()) == pytest.approx(1 / run["decode_tokens_per_second"])
        assert stages["rope + cache + attend"] > 0


def test_the_table_has_a_row_for_each_length_given(bench):
    lines = bench("-p", "9,5", "--profile").stdout.splitlines()
    assert [line.split()[0] for line in lines if "tok/s" in line] == ["5", "9"]
    assert sum("linear(ffn_down) + add" in line for line in lines) == 2


@pytest.mark.parametrize(("lengths", "cause"), [("3000", "3032 tokens"), ("5,x", "'x'")])
def test_a_bad_length_is_refused(bench, lengths, cause):
    result = bench("-p", lengths)
    assert result.exit_code != 0
    assert cause in result.stderr
