import importlib.util
import tomllib
from pathlib import Path

import pytest

from commands import failure, output
from hf_folders import write_folder
from installs import install, python
from nopal.cli import new_plugin
from nopal.convert.pipeline import convert_folder
from nopal.files import ModelFile


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_package_passes_its_tests_once_installed(tmp_path):
    assert "cd nopal-my-net-2" in output("new-plugin", "my-net_2")
    package, site = tmp_path / "nopal-my-net-2", tmp_path / "site"
    assert (
        tomllib.loads((package / "pyproject.toml").read_text())["project"]["name"] == package.name
    )
    assert "no architecture is named" in python(site, "-m", "pytest", package).stdout
    install(package, site)
    result = python(site, "-m", "pytest", package)
    assert result.returncode == 0, result.stdout


def test_the_plugin_converts_its_checkpoints(tmp_path):
    output("new-plugin", "mine")
    spec = importlib.util.spec_from_file_location("nopal_mine", "nopal-mine/nopal_mine.py")
    spec.loader.exec_module(plugin := importlib.util.module_from_spec(spec))
    convert_folder(write_folder(tmp_path / "hf", model_type="mine"), Path("out.gguf"), arch=plugin)
    with ModelFile(tmp_path / "out.gguf") as file:
        assert file.architecture == "mine"


@pytest.mark.parametrize(
    "name",
    ["", "Mine", "2b", "a b", "../up", "a/b", "a.b", 'a"', "a-", "a--b", "é", "a\n", "a" * 65],
)
def test_a_bad_name_is_refused(name, tmp_path):
    assert "cannot name a plugin" in failure("new-plugin", name)
    assert not list(tmp_path.iterdir())


def test_an_installed_name_is_refused(tmp_path):
    assert "already has the architecture 'llama'" in failure("new-plugin", "llama")
    assert not list(tmp_path.iterdir())


def test_a_bundled_name_is_free_if_its_module_is(tmp_path):
    output("new-plugin", "qwen")
    assert (tmp_path / "nopal-qwen" / "nopal_qwen.py").is_file()
    assert "already has the architecture 'qwen'" in failure("new-plugin", "qwen-family")


@pytest.mark.posix
def test_nothing_is_overwritten():
    output("new-plugin", "folder")
    kept = [Path("nopal-folder/nopal_folder.py"), Path("nopal-file")]
    for path in kept:
        path.write_text("mine")
    Path("nopal-link").symlink_to("nowhere")
    for name in ("folder", "file", "link"):
        assert "already exists" in failure("new-plugin", name)
    assert [path.read_text() for path in kept] == ["mine", "mine"]
    assert not Path("nowhere").exists()


def test_a_failure_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(new_plugin, "_TEMPLATES", tmp_path / "absent")
    assert "absent" in failure("new-plugin", "mine")
    assert not list(tmp_path.iterdir())
