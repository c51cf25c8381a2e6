"""The recipes of docs/clients.md, against the command that it gives."""

import re
import subprocess
from pathlib import Path

import pytest

from commands import spawn

PAGE = (Path(__file__).parents[2] / "docs" / "clients.md").read_text("utf-8")


@pytest.mark.real_weights
def test_each_client_gets_the_answer(capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    arguments = re.search(r"(?m)^nopal (serve .*)", PAGE)[1].split()
    with spawn(*arguments, "--port", "0", "--quiet", stdout=subprocess.DEVNULL) as server:
        try:
            found = (re.search(rb"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            address, scope = next(filter(None, found))[0].decode(), {}
            for code in re.findall(r"(?s)```python\n(.*?)```", PAGE):
                exec(code.replace("http://127.0.0.1:8080", address), scope)
                said = capsys.readouterr().out
                assert "Paris" in said
                assert "embed" not in code or said.endswith("\n384\n")
        finally:
            server.terminate()
