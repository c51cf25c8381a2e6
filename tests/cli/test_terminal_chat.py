import re

from commands import PATIENCE, Terminal, parrot_file

UP, HOME, BACKSPACE, CTRL_C, CTRL_D = "\x1b[A", "\x01", "\x7f", "\x03", "\x04"


def counts(shown):
    """The tokens that a turn evaluated, and those that it took from the cache."""
    found = re.search(r"prefill (\d+) tokens(?: \(\+(\d+) cached\))?", shown)
    assert found, shown
    return int(found[1]), int(found[2] or 0)


def test_turns_reuse_the_cache_until_a_reset(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "▁Bon", "jour")
    with Terminal("run", path, "--system", "Be brief") as screen:
        screen.until(">>> ")
        first = screen.say("Hi")
        assert "Bonjour\r\n" in first
        length, cached = counts(first)
        assert cached == 0
        assert counts(screen.say("More"))[1] == length + 2
        assert "There is no /rest" in screen.say("/rest")
        screen.say("/reset")
        assert counts(screen.say("Hi")) == (length, 0)
        screen.type(CTRL_D)
        screen.until("\n")
        assert screen.process.wait(PATIENCE) == 0


def test_lines_are_edited_recalled_and_continued(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "ok")
    with Terminal("run", path, env={"LC_ALL": "C"}) as screen:
        screen.until(">>> ")
        length, _ = counts(screen.say("x"))
        assert "forgotten" in screen.say(f"resetx{BACKSPACE}{HOME}/")
        assert counts(screen.say(UP + UP)) == (length, 0)
        screen.say("/reset")
        assert counts(screen.say("x\\\ré")) == (length + len("\né".encode()), 0)


def test_ctrl_c_stops_the_reply_and_not_the_chat(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "la", forever=True, context=1 << 20)
    with Terminal("run", path, "-t", 1) as screen:
        screen.until(">>> ")
        turns = []
        for _ in range(2):
            screen.type("Hi\r")
            screen.until("lalala")
            screen.type(CTRL_C)
            screen.until("Stopped.")
            turns.append(counts(screen.until(">>> ")))
        assert turns[1][1] >= turns[0][0] + 2  # the part that was said is in the conversation
        screen.type("/exit\r")
        assert screen.process.wait(PATIENCE) == 0


def test_a_full_context_loses_nothing_until_dropping_is_asked_for(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "ok", context=64)
    with Terminal("run", path) as screen:
        screen.until(">>> ")
        length, _ = counts(screen.say("x" * 20))
        assert re.search(r"needs \d+ tokens, but the context holds 64", screen.say("y" * 30))
        assert counts(screen.say("z"))[1] == length + 1
        screen.say("/drop")
        shown = screen.say("y" * 30)
        assert "ok\r\n" in shown
        assert "4 oldest messages were left out" in shown


def test_a_bad_option_ends_the_chat_before_it_starts(path):
    with Terminal("run", path, "--top-p", 7) as screen:
        assert ">>>" not in screen.until("top_p must be")
        assert screen.process.wait(PATIENCE) == 1
