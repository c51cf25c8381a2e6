import pytest

import nopal
from scripted import chatml_file


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return chatml_file(tmp_path_factory.mktemp("mes modèles") / "tiny é.gguf", context=1024)


@pytest.fixture(scope="session")
def model(path):
    with nopal.load(path, threads=1) as model:
        yield model


@pytest.fixture
def third_party(tmp_path):
    """The environment of a process in which an extension and a broken plugin are installed."""
    info = tmp_path / "extras-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(
        "[nopal.architectures]\nbroken = broken_plugin\n[nopal.extensions]\nhalve = halve_plugin\n"
    )
    (tmp_path / "broken_plugin.py").write_text("raise RuntimeError('no luck')")
    (tmp_path / "halve_plugin.py").write_text(
        '"""Halve the FFN."""\n'
        "from nopal.plugin import hookimpl, ops\n"
        "@hookimpl(wrapper=True)\n"
        "def feed_forward():\n"
        "    return ops.scale((yield), 0.5)\n"
    )
    return {"PYTHONPATH": str(tmp_path)}
