"""The examples of docs/migrating.md, run in order, with tiny models under the names they use."""

import re
import shlex
from pathlib import Path

import pytest

import nopal
from commands import output
from nopal.sources import cache, names
from nopal.testing import tiny_model
from served import serving

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def downloaded(path, tmp_path, monkeypatch):
    monkeypatch.setenv("NOPAL_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    embedder = tiny_model("llama").write(tmp_path / "embedder.gguf")
    for alias, file in (("qwen3:4b", path), ("all-minilm", embedder)):
        cache.remember(str(names.identify(alias)), [file])


@pytest.mark.filterwarnings("ignore:the context is 4096")
def test_the_python_examples_run(model, capsys):
    scope = {"__name__": "example"}
    with serving(model) as server:
        for code in blocks("python"):
            exec(code.replace(":8080/", f":{server.port}/"), scope)
    scope["model"].close()
    assert re.search("^(Vigo|Bilbao)$", capsys.readouterr().out, re.MULTILINE)
    assert isinstance(scope["port"], scope["Port"])
    assert isinstance(scope["call"], nopal.ToolCall)
    assert len(scope["notes"]) == 2
    assert scope["done"].usage.prompt_tokens == len(model.chat_tokens(scope["messages"]))


def test_the_commands_run():
    (lines,) = blocks("sh")
    for line in lines.splitlines():
        output(*shlex.split(line.removeprefix("nopal ")))
    assert [entry.name for entry in cache.entries()] == [str(names.identify("qwen3:4b"))]
