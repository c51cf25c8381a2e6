"""Run `nopal` in this process, in another, or on a terminal; and a model that says set words."""

import json
import os
import select
import subprocess
import sys
from itertools import pairwise

import numpy as np
from click.testing import CliRunner

from nopal.cli import main
from nopal.testing import tiny_model
from scripted import CHATML

NOPAL = [sys.executable, "-m", "nopal"]
PATIENCE = 120  # seconds; only a failing test waits so long


def invoke(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)


def output(*arguments, input=None):
    result = invoke(*arguments, input=input)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def parsed(*arguments, input=None):
    return json.loads(output(*arguments, "--json", input=input))


def failure(*arguments, input=None):
    result = invoke(*arguments, input=input)
    assert result.exit_code != 0
    assert result.stdout == ""
    return result.stderr


def spawn(*arguments, env=None, **streams):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*NOPAL, *arguments], env=os.environ | (env or {}), **pipes | streams)


def parrot_file(path, *pieces, forever=False, context=256):
    """A chat model whose every reply is these pieces: each token alone decides the next."""
    tiny = tiny_model(
        "llama",
        layers=1,
        context=context,
        control_tokens=("<|im_start|>", "<|im_end|>"),
        metadata={"tokenizer.chat_template": CHATML},
    )
    tokens = tiny.metadata["tokenizer.ggml.tokens"]
    tokens[-len(pieces) :] = pieces
    ids = list(range(len(tokens) - len(pieces), len(tokens)))
    chain = [tokens.index("<0x0A>"), *ids, ids[0] if forever else tokens.index("<|im_end|>")]
    for name, tensor in tiny.tensors.items():
        tiny.tensors[name] = np.full_like(tensor, "norm" in name)
    for place, (token, successor) in enumerate(pairwise(chain)):
        tiny.tensors["token_embd.weight"][token, place] = 1
        tiny.tensors["output.weight"][successor, place] = 10
    return tiny.write(path)


class Terminal:
    """`nopal` with a pseudo-terminal as its controlling terminal, so that Ctrl-C is a signal."""

    def __init__(self, *arguments, env=None):
        self.screen, side = os.openpty()
        start = (
            "import os, signal; os.login_tty(os.dup(0)); "
            "signal.signal(signal.SIGINT, signal.default_int_handler); "
            "from nopal.cli import main; main()"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, *map(str, arguments)],
            stdin=side,
            stdout=side,
            stderr=side,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull} | (env or {}),
        )
        os.close(side)
        self.unread = b""

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def until(self, text):
        """What appears, up to the end of the text."""
        while text.encode() not in self.unread:
            assert select.select([self.screen], [], [], PATIENCE)[0], self.unread
            self.unread += os.read(self.screen, 1 << 16)
        seen, _, self.unread = self.unread.partition(text.encode())
        return seen.decode() + text

    def say(self, keys):
        self.type(keys + "\r")
        self.until("\n")
        return self.until(">>> ")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)
