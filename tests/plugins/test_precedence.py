"""Extensions come before the architecture, which comes before its base and the core."""

from types import SimpleNamespace

import pytest

from nopal.files import ModelFile
from nopal.hooks.manager import hooks_for
from nopal.plugin import Architecture, Config, hookimpl
from nopal.testing import tiny_model


@pytest.fixture
def file(tmp_path):
    with ModelFile(tiny_model("llama").write(tmp_path / "model.gguf")) as file:
        yield file


def answers(window, **hooks):
    @hookimpl
    def load_config(file):
        return window and Config.from_file(file, window=window)

    return SimpleNamespace(load_config=load_config, **hooks)


def appends(digit):
    @hookimpl(wrapper=True)
    def load_config(file):
        return Config.from_file(file, window=10 * (yield).window + digit)

    return SimpleNamespace(load_config=load_config)


def child(window, **hooks):
    identity = hookimpl(lambda: Architecture("child", "", extends="llama"))
    return answers(window, architecture=identity, **hooks)


@pytest.mark.parametrize(
    ("own", "extensions", "window"),
    [
        (None, [], 0),
        (1, [], 1),
        (1, [answers(2)], 2),
        (1, [answers(2), answers(3)], 3),
        (1, [answers(2), answers(None)], 2),
        (1, [appends(2), appends(3)], 123),
        (1, [answers(2), appends(3)], 23),
        (1, [appends(3), answers(2)], 23),
    ],
)
def test_the_order_of_answers(file, own, extensions, window):
    assert hooks_for(file, child(own), extensions).call("load_config", file=file).window == window


def test_merged_answers_are_settled_role_by_role(file):
    arch = child(None, tensor_names=hookimpl(lambda: {"q": "arch.q", "k": "arch.k"}))
    extension = SimpleNamespace(tensor_names=hookimpl(lambda: {"k": "extension.k"}))
    names = hooks_for(file, arch, [extension]).merged("tensor_names")
    assert [names[role] for role in ("q", "k", "rope_divisors", "v")] == [
        "arch.q",
        "extension.k",
        "rope_freqs",
        "blk.{layer}.attn_v",
    ]
