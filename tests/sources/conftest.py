import socket

import pytest
from huggingface_hub import close_session, constants

from loopback_hub import Hub


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A hub on loopback and empty caches, for this process and those that it starts."""
    server, home = Hub(), tmp_path_factory.mktemp("home")
    for variable, constant, value in (
        ("HF_ENDPOINT", "ENDPOINT", server.url),
        ("HF_HOME", "HF_HOME", str(home / "hf")),
        ("HF_HUB_CACHE", "HF_HUB_CACHE", str(home / "hf" / "hub")),
        ("HF_TOKEN_PATH", "HF_TOKEN_PATH", str(home / "token")),
    ):
        monkeypatch.setenv(variable, value)
        monkeypatch.setattr(constants, constant, value)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("NOPAL_HOME", str(home / "nopal"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for variable in ("HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(variable, raising=False)
    connect = socket.create_connection

    def only_the_hub(address, *args, **options):
        if tuple(address) != server.server_address:
            pytest.fail(f"a test of the loopback hub tried to reach {address}")
        return connect(address, *args, **options)

    monkeypatch.setattr(socket, "create_connection", only_the_hub)
    close_session()  # the client keeps its connections and proxy settings
    yield server
    close_session()
    server.stop()
