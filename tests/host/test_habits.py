"""What people do on Windows. Each test runs on any system, unless it says otherwise."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nopal
from commands import PATIENCE, failure, output, parrot_file, spawn
from nopal.convert.atomic import writing
from nopal.testing import tiny_model

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows does this")
PIECES = ("é", "中", "🌵")
REPLY = "".join(PIECES)


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "Mis modelos" / "模型 é"
    folder.mkdir(parents=True)
    return parrot_file(folder / "a parrot.gguf", *PIECES)


def test_a_path_with_spaces_and_any_script(path):
    assert output("run", path, "hi", "--temperature", 0).strip() == REPLY
    with nopal.load(path) as model:
        session = model.session()
        session.eval([5, 6, 7])
        session.save(path.with_name("сессия 1"))
        want = session.eval([8])
        assert (model.load_session(path.with_name("сессия 1")).eval([8]) == want).all()


@pytest.mark.parametrize("name", [r"C:\models\none", "c:/models/none", r"D:\a b\none.gguf"])
def test_a_drive_is_never_a_name_with_a_tag(name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert f"cannot open {Path(name)}: " in failure("run", name, "hi")


@pytest.mark.parametrize("page", ["cp437", "cp1252", "cp932"])
def test_a_pipe_in_a_legacy_code_page_gets_utf8(path, page):
    child = spawn("run", path, "hi", "--temperature", "0", env={"PYTHONIOENCODING": page})
    said, errors = child.communicate(timeout=PATIENCE)
    assert (child.returncode, said.decode().strip()) == (0, REPLY), errors


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])  # PowerShell's > and -Encoding utf8
def test_a_batch_that_powershell_wrote(path, tmp_path, encoding):
    body = {"messages": [{"role": "user", "content": "¿qué?"}], "temperature": 0}
    rows = [{"custom_id": name, "url": "/v1/chat/completions", "body": body} for name in "añ"]
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    (tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    for _ in range(2):  # the second finds that all is done
        output("batch", path, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    results = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert sorted(result["custom_id"] for result in results) == ["a", "ñ"]
    for result in results:
        assert result["response"]["body"]["choices"][0]["message"]["content"] == REPLY


def test_ctrl_c_stops_a_reply(tmp_path):
    """The signal is raised on another thread, as Windows does, while the main one waits."""
    path = parrot_file(tmp_path / "m.gguf", "a", "b", forever=True, context=1 << 20)
    program = (
        "import os, signal, sys, threading, time\n"
        "from nopal.cli import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def press():\n"
        "    while not os.path.exists(sys.argv[1] + '.now'): time.sleep(0.01)\n"
        "    signal.raise_signal(signal.SIGINT)\n"
        "threading.Thread(target=press, daemon=True).start()\n"
        "main(['run', sys.argv[1], 'hi', '--temperature', '0', '-n', '1000000'])\n"
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as child:
        assert child.stdout.read(4) == b"abab"
        Path(f"{path}.now").touch()
        said, errors = child.communicate(timeout=PATIENCE)
    assert child.returncode == 128 + signal.SIGINT, errors
    assert len(said) < 900_000
    assert b"Traceback" not in errors


@on_windows
def test_a_loaded_model_is_not_replaced_and_the_error_says_why(tmp_path):
    tiny = tiny_model("llama")
    source = tiny.write(tmp_path / "source.gguf")
    target = shutil.copy(source, tmp_path / "target.gguf")
    with nopal.load(target) as model:
        want = model.session().eval([5, 6])
        with (
            pytest.raises(nopal.NopalError, match="open in some program"),
            writing(target, replace=True) as new,
        ):
            new.write(b"other")
        with pytest.raises(PermissionError):
            target.open("r+b")
        assert (model.session().eval([5, 6]) == want).all()
    assert target.read_bytes() == source.read_bytes()
    target.unlink()  # closing the model let go of it
