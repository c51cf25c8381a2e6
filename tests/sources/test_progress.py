import io
import sys

from nopal.cli.progress import progress_bars


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_only_for_work_and_its_cursor_back(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress_bars() as progress:
        assert terminal.getvalue() == ""
        for done in (0, 1_000_000, 2_000_000):
            progress("Fetching [bold]\x1b]0;x", done, 2_000_000)
        drawn = terminal.getvalue()
    assert "Fetching [bold]\\x1b]0;x" in drawn
    assert "1.9/1.9 MiB" in drawn
    assert drawn.rindex("\x1b[?25h") > drawn.rindex("\x1b[?25l")


def test_a_pipe_gets_one_line_for_each_task(capsys):
    with progress_bars() as progress:
        for label in ("Fetching", "Converting"):
            for done in range(3):
                progress(label, done, 2_500_000_000)
    assert capsys.readouterr() == ("", "Fetching (2.3 GiB)\nConverting (2.3 GiB)\n")
