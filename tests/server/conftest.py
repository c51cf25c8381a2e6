import pytest

import nopal
from nopal.server.calls import Catalog, answer
from scripted import chatml_file
from served import Steered, serving


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = chatml_file(tmp_path_factory.mktemp("m") / "m.gguf", context=1024)
    with nopal.load(path, threads=1) as model:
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
    return lambda path, **fields: answer(Catalog("tiny", served), f"/v1/{path}", fields)
