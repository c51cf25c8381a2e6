"""Plugins are found through real entry points, and a broken one never stops the others."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nopal
from commands import failure, output, parsed
from nopal.hooks import registry
from nopal.testing import tiny_model

BUILT_IN = {"bert", "deepseek", "gemma", "gpt-oss", "granite", "granite-hybrid", "lfm2", "lfm3"}
BUILT_IN |= {"llama", "mistral", "phi3", "qwen", "qwen4", "smollm3"}
HALVE = """
from nopal.plugin import hookimpl, ops
@hookimpl(wrapper=True)
def feed_forward():
    return ops.scale((yield), 0.5)
"""


def source(name, claims="file.architecture == 'cholla'", extends=None):
    return f"""
from nopal.plugin import Architecture, hookimpl
@hookimpl
def architecture():
    return Architecture({name!r}, "A test's plugin", extends={extends!r})
@hookimpl
def claims(file):
    return {claims}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package of one module on the path, as pip would, before the first look-up."""
    monkeypatch.setattr(registry, "_found", {})
    modules = []

    def install(package, code, name=None, group="architectures", line=None):
        site, module = tmp_path / f"site-{package}", f"{package}_plugin"
        info = site / f"{package}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        line = line or f"{name or package} = {module}"
        (info / "entry_points.txt").write_text(f"[nopal.{group}]\n{line}\n")
        (site / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(site)
        modules.append(module)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def llama(tmp_path):
    return tiny_model("llama").write(tmp_path / "llama.gguf")


@pytest.fixture
def cholla(tmp_path):
    return tiny_model("cholla").write(tmp_path / "cholla.gguf")


def runner(path, **options):
    with nopal.load(path, threads=1, **options) as model:
        assert model.session().eval([1, 2]).shape == (512,)
        return model.architecture


def logits(path, **options):
    with nopal.load(path, threads=1, **options) as model:
        return model.session().eval([1, 2, 3])


def errors():
    return {p["package"]: p["error"] for p in parsed("list-archs")["architectures"] if p["error"]}


@pytest.mark.parametrize(
    ("code", "line", "reason"),
    [
        ("raise RuntimeError('no luck')", None, "no luck"),
        ("raise SystemExit(2)", None, "SystemExit"),
        ("def (", None, "SyntaxError"),
        ("", "broken = no_such_module", "ModuleNotFoundError"),
        ("", "no equals sign", "entry points cannot be read"),
        (source("broken") + "NOPAL_API = 7", None, "plugin API version 7"),
        (source("broken") + "@hookimpl\ndef rop(): pass", None, "did you mean 'rope'"),
        (source("broken", extends="absent"), None, "extends 'absent'"),
        (source("broken", extends="broken"), None, "in a circle"),
    ],
    ids=["raises", "exits", "syntax", "module", "list", "version", "hook", "base", "circle"],
)
def test_a_broken_plugin_is_listed_and_the_rest_work(install, llama, cholla, code, line, reason):
    install("broken", code, line=line)
    install("sound", source("sound"))
    assert (runner(llama), runner(cholla)) == ("llama", "sound")
    assert reason in errors()["broken"]
    (row,) = [row for row in output("list-archs").splitlines() if row.startswith("broken")]
    assert "FAILED" in row
    assert reason in row
    assert reason in failure("inspect", cholla, "--arch", "broken")


@pytest.mark.parametrize(("claims", "reason"), [("1 / 0", "ZeroDivision"), ("'yes'", "a bool")])
def test_a_claim_that_fails_is_mentioned_only_if_nobody_runs_the_file(
    install, llama, cholla, claims, reason
):
    install("broken", source("broken", claims))
    assert runner(llama) == "llama"
    with pytest.raises(nopal.ModelError, match=f"plugin 'broken', hook 'claims'.*{reason}"):
        nopal.load(cholla)


def test_two_plugins_with_one_name_both_fail(install, llama):
    install("first", source("twin"), name="twin")
    install("second", source("twin"), name="twin")
    assert runner(llama) == "llama"
    for package in ("first", "second"):
        assert errors()[package] == "first and second both register the name 'twin'"


def test_an_outside_plugin_takes_a_bundled_name_and_the_files_that_it_claims(install, llama):
    before = logits(llama)
    registry._found.clear()
    install("rival", source("llama", "file.architecture == 'llama'") + HALVE, name="llama")
    assert not np.allclose(logits(llama), before, atol=0.01)
    np.testing.assert_array_equal(logits(llama, arch="llama"), logits(llama))
    assert errors() == {}
    assert "(yields to rival)" in output("list-archs")


def test_a_bundled_plugin_still_runs_what_its_namesake_leaves(install, llama, cholla, tmp_path):
    mistral = tiny_model("llama", control_tokens=["[INST]", "[/INST]"]).write(tmp_path / "m.gguf")
    before = [logits(llama), logits(mistral)]
    registry._found.clear()
    install("rival", source("llama") + HALVE, name="llama")
    assert (runner(cholla), runner(mistral)) == ("llama", "mistral")
    np.testing.assert_array_equal([logits(llama), logits(mistral)], before)


def test_an_outside_plugin_may_extend_the_bundled_one_whose_name_it_takes(install, llama):
    install("rival", source("llama", "True", extends="llama") + HALVE, name="llama")
    hooks = parsed("inspect", llama, "--graph")["hooks"]
    assert (hooks["rope"], hooks["feed_forward"]) == (["llama"], ["core", "llama"])


def test_an_outside_plugin_wins_a_file_and_an_alias(install, llama):
    code = source("mine", "file.architecture == 'llama'")
    install("mine", code.replace("extends=None", "aliases={'qwen3': 'me/mine'}"))
    assert runner(llama) == "mine"
    assert registry.alias("qwen3") == "me/mine"
    assert runner(llama, arch="llama") == "llama"


def test_a_broken_namesake_takes_nothing(install, llama):
    install("rival", "raise RuntimeError('no luck')", name="llama")
    assert runner(llama) == runner(llama, arch="llama") == "llama"
    assert "no luck" in errors()["rival"]


def test_two_claimants_are_named_and_arch_chooses(install, cholla):
    install("first", source("first"))
    install("second", source("second"))
    with pytest.raises(nopal.PluginError, match=r"'first'.*'second'.*hook 'claims'.*--arch"):
        nopal.load(cholla)
    assert runner(cholla, arch="second") == "second"


def test_a_claimant_beats_the_one_that_it_extends_and_inherits_its_hooks(install, llama):
    install("child", source("child", "file.architecture == 'llama'", extends="llama"))
    assert runner(llama) == "child"
    assert parsed("inspect", llama, "--graph")["hooks"]["rope"] == ["llama"]


def test_installing_changes_no_model_until_it_is_asked_for(install, llama):
    before = logits(llama)
    registry._found.clear()
    install("other", source("other") + HALVE)
    install("halve", HALVE, group="extensions")
    install("broken", "raise RuntimeError", group="extensions")
    np.testing.assert_array_equal(logits(llama), before)
    assert not np.allclose(logits(llama, plugins=["halve"]), before, atol=0.01)


def test_eight_threads_at_the_first_look_up_each_see_every_plugin(install):
    install("slow", "import time; time.sleep(0.3)" + source("slow"))
    install("broken", "raise RuntimeError")
    barrier = threading.Barrier(8)

    def look(_):
        barrier.wait()
        return {plugin.name: bool(plugin.error) for plugin in registry.installed()}

    with ThreadPoolExecutor(8) as pool:
        views = list(pool.map(look, range(8)))
    wanted = dict.fromkeys([*BUILT_IN, "slow"], False) | {"broken": True}
    assert all(wanted.items() <= view.items() for view in views)
