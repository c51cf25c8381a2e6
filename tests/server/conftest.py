import pytest

import nopal
from nopal.server.routes import answer
from nopal.testing import tiny_model
from scripted import CHATML, chatml_file
from served import Steered, catalog_of, serving


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf", context=1024)
    with nopal.load(path, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    unthinking = "{% if enable_thinking is false %}<think></think>{% endif %}"
    metadata = {"tokenizer.chat_template": "{{ mood or '' }}" + CHATML + unthinking}
    controls = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
    tiny = tiny_model("llama", control_tokens=controls, metadata=metadata, context=1024)
    with nopal.load(tiny.write(tmp_path_factory.mktemp("m") / "m.gguf"), threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def served(model):
    return Steered(model)


@pytest.fixture
def steer(served):
    """Give a function that makes further options for each of the server's replies."""
    yield lambda options: setattr(served, "steer", options)
    served.steer = dict


@pytest.fixture(scope="module")
def server(served):
    with serving(served) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def call(served):
    """Answer a request with no server."""
    catalog = catalog_of(served)
    return lambda path, **fields: answer(catalog, f"/v1/{path}", fields)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
