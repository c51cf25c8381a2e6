"""What only a real process shows: signals, pipes, locales and imports."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nopal
from commands import PATIENCE, Terminal, failure, invoke, output, parrot_file, spawn
from nopal.cli import main, terminal
from scripted import user

HOSTILE = "a\x1b]0;title\x07\x9b2J\rb\u202ec"
ASCII_ONLY = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def endless(tmp_path):
    return parrot_file(tmp_path / "m.gguf", "la", forever=True, context=1 << 20)


def test_version():
    assert output("--version") == f"nopal {nopal.__version__}\n"


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_listed_command_exists(name):
    assert f"\n  {name} " in output("--help")
    assert output(name, "--help").startswith(f"Usage: nopal {name} ")


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from nopal.cli import main\n"
        "for line in ['--help'], ['run', '--help']: main(line, standalone_mode=False)\n"
        "assert not {'numpy', 'rich', 'huggingface_hub', 'tokenizers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_an_error_and_a_warning_are_one_line_each(path, tmp_path):
    (empty := tmp_path / "empty.gguf").touch()
    (line,) = failure("run", empty, "Hi").splitlines()
    assert line.startswith(f"Error: {empty}")
    warning = invoke("run", path, "Hi", "-n", 1, "-c", 2000).stderr
    assert warning == "Warning: the context is 2000, but the model was trained for 1024\n"


def test_two_processes_differ_without_a_seed_and_agree_with_zero(path):
    arguments = ("run", path, "Hi", "-n", "30", "--temp", "5", "-t", "1")
    runs = [spawn(*arguments, *seed) for seed in ([], [], ["-s", "0"], ["-s", "0"])]
    first, second, third, fourth = (run.communicate()[0] for run in runs)
    assert [run.returncode for run in runs] == [0] * 4
    assert first != second
    assert third == fourth != b""


def test_ctrl_c_in_one_shot_exits_130(endless):
    with Terminal("run", endless, "Hi", "-t", 1) as screen:
        screen.until("lala")
        screen.process.send_signal(signal.SIGINT)
        screen.until("\n")
        assert screen.process.wait(PATIENCE) == 130


def test_a_closed_pipe_is_quiet(endless):
    with spawn("run", endless, "Hi", "-t", "1") as process:
        assert process.stdout.read(4) == b"lala"
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_message(path):
    with Path("/dev/full").open("wb") as full:
        process = spawn("tokenize", path, "Hi", stdout=full)
    assert process.communicate()[1] == b"Error: [Errno 28] No space left on device\n"
    assert process.returncode == 1


def test_a_pipe_that_stays_open_and_silent_does_not_hang_a_prompt(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "yes")
    with spawn("run", path, "Hi", stdin=subprocess.PIPE) as process:
        assert process.wait(PATIENCE) == 0
        assert process.stdout.read() == b"yes\n"
        assert b"without the standard input" in process.stderr.read()


@pytest.mark.parametrize(("late", "status"), [(b"the notes\n", 1), (b"\n", 0)])
def test_text_that_comes_too_late_on_a_pipe_is_an_error(tmp_path, late, status):
    path = parrot_file(tmp_path / "m.gguf", "la" * 500, forever=True)
    with spawn("run", path, "Hi", "-n", "200", "-t", "1", stdin=subprocess.PIPE) as process:
        # The reply is larger than its pipe, so the command cannot end before it is read.
        assert b"without the standard input" in process.stderr.readline()
        process.stdin.write(late)
        process.stdin.flush()
        reply, errors = process.communicate(timeout=PATIENCE)
    assert (len(reply), process.returncode) == (200_001, status)
    assert (b"made without it; run again with -f -" in errors) == bool(status)


def test_text_goes_in_and_out_as_utf8_in_an_ascii_locale(path, model):
    arguments = ("run", path, "é世", "-n", "20", "-s", "0")
    process = spawn(*arguments, env=ASCII_ONLY, stdin=subprocess.PIPE)
    reply, errors = process.communicate("мир".encode("utf-16"))
    text = model.chat(user("мир\n\né世"), max_tokens=20, seed=0).text
    assert not text.isascii()
    assert (reply.decode().rstrip("\n"), errors) == (text.rstrip("\n"), b"")


def test_a_reply_cannot_command_a_terminal_and_a_pipe_gets_it_whole(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", HOSTILE, "\tend")
    with Terminal("run", path, "Hi") as screen:
        assert screen.until("end") == "a\\u001b]0;title\\u0007\\u009b2J\\u000db\\u202ec\tend"
    assert invoke("run", path, "Hi").stdout_bytes.decode() == f"{HOSTILE}\tend\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "Hi", "--json"],
        ["run", "Hi", "--override-kv", f"general.architecture={HOSTILE}"],
        [
            "run",
            "Hi",
            "--override-kv",
            f"tokenizer.chat_template={{{{raise_exception({HOSTILE!a})}}}}",
        ],
        ["run", "-f", HOSTILE],
        ["run", "Hi", HOSTILE],
        ["inspect", "--override-kv", f"{HOSTILE}={HOSTILE}"],
        ["inspect", "--json", "--override-kv", f"{HOSTILE}={HOSTILE}"],
        ["tokenize", "Hi", "--override-kv", f"tokenizer.ggml.model={HOSTILE}"],
        ["embed", HOSTILE],
    ],
)
def test_no_command_prints_a_control_character(tmp_path, arguments):
    path = parrot_file(tmp_path / "m.gguf", HOSTILE)
    shown = invoke(arguments[0], path, *arguments[1:]).output_bytes.decode()
    assert "202e" in shown
    assert not set(shown) & set("\x1b\x07\x9b\r\u202e")


def test_escaping_keeps_scripts_and_json():
    writing = "می\u200cخواهم 👩\u200d🚀\n\tend"
    assert terminal.harmless(writing) == writing
    assert json.loads(terminal.harmless(json.dumps(HOSTILE, ensure_ascii=False))) == HOSTILE
