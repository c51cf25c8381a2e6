import json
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


def test_set_system_and_triple_quotes(tmp_path):
    path = parrot_file(tmp_path / "m.gguf", "la", forever=True)
    with Terminal("run", path, "-n", 1) as screen:
        screen.until(">>> ")
        length = sum(counts(screen.say("x")))
        screen.say("/set parameter num_predict 3")
        assert "top_p must be" in screen.say("/set top-p 7")
        assert "takes a whole number" in screen.say("/set max_tokens many")
        assert "no setting 'mirostat'" in screen.say("/set mirostat 1")
        assert re.search(r"max_tokens +3\r\n.*top_p +default", screen.say("/set"), re.DOTALL)
        screen.say("/reset")
        shown = screen.say('"""/exit\r\r\\\r"""')
        assert "lalala\r\n" in shown
        screen.say('/system """Be\rbrief"""')
        assert "Be\r\nbrief" in screen.say("/system")
        screen.say(f"/save {tmp_path}/chat")
        assert json.loads((tmp_path / "chat").read_text())["messages"] == [
            {"role": "system", "content": "Be\nbrief"},
            {"role": "user", "content": "/exit\n\n\\"},
            {"role": "assistant", "content": "lalala"},
        ]
        screen.say('/system ""')
        screen.say("/reset")
        assert sum(counts(screen.say("x"))) == length


def test_a_saved_chat_comes_back_with_its_messages_and_its_cache(tmp_path):
    path, saved = parrot_file(tmp_path / "m.gguf", "▁Bon", "jour"), tmp_path / "mon café"
    with Terminal("run", path, "--system", "Be brief") as screen:
        screen.until(">>> ")
        screen.say("Hi")
        assert "Saved 3 messages" in screen.say(f"/save {saved}")
        next_turn = counts(screen.say("More"))
        before = path.read_bytes()
        assert "not a saved chat" in screen.say(f"/save {path}")
        assert path.read_bytes() == before
        assert "there is no folder" in screen.say(f"/save {tmp_path}/absent/chat")
    with Terminal("run", path) as screen:
        screen.until(">>> ")
        assert "Loaded 3 messages" in screen.say(f'/load "{saved}"')
        assert "cannot read" in screen.say(f"/load {tmp_path}/absent")
        assert counts(screen.say("More")) == next_turn
        (tmp_path / "mon café.session").write_bytes(b"damaged")
        assert "evaluated again" in screen.say(f"/load {saved}")
        assert sum(counts(screen.say("More"))) == sum(next_turn)
