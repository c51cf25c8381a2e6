"""The reference pages list the whole plugin API, and their examples run."""

import dataclasses
import inspect
import re
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import nopal
from nopal import plugin, testing
from nopal.graph.interpreter import FUNCTIONS, interpret
from nopal.hooks import defaults, specs
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import build_network
from nopal.hooks.results import RESULTS
from nopal.tools.debug.stages import SUSPECTS

DOCS = Path(__file__).parents[2] / "docs"
HOOKS, TESTING = ((DOCS / name).read_text("utf-8") for name in ("hooks.md", "plugin-testing.md"))


def section(page, title):
    return page.split(f"\n## {title}\n")[1].split("\n## ")[0]


def listed(page, title):
    """Each name in the first column of the section's tables, with its arguments' names."""
    cells = " ".join(re.findall(r"(?m)^\| (`.*?) \|", section(page, title)))
    return {
        name: re.findall(r"(?:^|, )\*?(\w+)", arguments)
        for name, arguments in re.findall(r"`(\w+)(?:\((.*?)\))?`", cells)
    }


def signatures(owner, names):
    return {name: list(inspect.signature(getattr(owner, name)).parameters) for name in names}


def examples(page):
    modules = []
    for source in re.findall(r"(?s)```python\n(.*?)```", page):
        modules.append(ModuleType("example"))
        exec(source, vars(modules[-1]))
    return modules


def test_every_hook_is_listed_with_its_arguments():
    hooks = [name for name, value in vars(specs).items() if hasattr(value, "nopal_spec")]
    assert set(hooks) == set(RESULTS)
    assert listed(HOOKS, "Hooks") == signatures(specs, hooks)


def test_every_op_is_listed_with_its_arguments():
    assert listed(HOOKS, "Ops") == signatures(plugin.ops, plugin.ops.__all__)
    assert [name for name in FUNCTIONS if f"`{name}`" not in section(HOOKS, "Ops")] == []


def test_the_ops_keyword_only_arguments_are_marked():
    for name, arguments in re.findall(r"`(\w+)\((.*?)\)`(?=,| \|)", section(HOOKS, "Ops")):
        if name in plugin.ops.__all__:
            parameters = inspect.signature(getattr(plugin.ops, name)).parameters.values()
            marked = re.findall(r", (\w+)", arguments.partition("*")[2])
            assert marked == [p.name for p in parameters if p.kind is p.KEYWORD_ONLY], name


def test_every_role_is_listed_with_its_name():
    rows = re.findall(r"(?m)^\| `(.*)` \| `(.*)` \|", section(HOOKS, "Roles"))
    assert dict(rows) == defaults.tensor_names()


@pytest.mark.parametrize("kind", [plugin.Layer, plugin.Rope, plugin.Config])
def test_every_member_is_mentioned(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = [name for name in (*dir(kind), *(f.name for f in fields)) if not name.startswith("_")]
    assert [name for name in names if not re.search(f"`{name}[`(]", HOOKS)] == []


def test_the_api_version_is_stated():
    assert f"The plugin API version is {specs.API_VERSION}." in HOOKS


def test_every_check_stage_and_keyword_is_listed():
    checks = {name for name in vars(testing.Conformance) if name.startswith("test_")}
    assert checks <= set(listed(TESTING, "The conformance suite"))
    assert list(listed(TESTING, "nopal check")) == list(SUSPECTS)
    keywords = list(inspect.signature(testing.tiny_model).parameters)[1:]
    assert set(keywords) <= set(listed(TESTING, "Tiny models"))


def test_the_hook_examples_do_what_they_say(tmp_path):
    def logits(*plugins):
        with nopal.load(model.write(tmp_path / "m.gguf"), threads=1, plugins=plugins) as loaded:
            return loaded.session().eval([1, 20, 30])

    softcap, fused, *_ = examples(HOOKS)
    model = testing.tiny_model("llama")
    model.tensors["output.weight"] *= 20
    plain = logits()
    np.testing.assert_allclose(logits(softcap), 30 * np.tanh(plain / 30), atol=1e-3)
    model.fuse(*(f"blk.{{layer}}.ffn_{part}.weight" for part in ("gate_up", "gate", "up")))
    np.testing.assert_array_equal(logits(fused), plain)


def test_the_examples_of_experts_and_recurrence_do_what_they_say(tmp_path):
    def logits(model, ids, **options):
        with plugin.ModelFile(model.write(tmp_path / "m.gguf")) as file:
            return interpret([build_network(file, hooks_for(file, **options)).logits], ids)[0]

    *_, experts, recurrent = examples(HOOKS)
    model, ids = testing.tiny_model("llama", experts=4), [1, 20, 30]
    bundled = logits(model, ids, arch="mistral")
    np.testing.assert_array_equal(logits(model, ids, arch="llama", plugins=[experts]), bundled)
    model = testing.tiny_model("llama", layers=1, kv_heads=4)
    model.add("blk.0.ssm_alpha.weight", 4, 64)
    model.add("blk.0.ssm_conv1d.weight", 64, 2)
    one, other = (logits(model, [first, 20, 30], plugins=[recurrent]) for first in (1, 2))
    assert not np.allclose(one[2], other[2], atol=1e-3)  # only the scan's state reaches so far


def test_the_testing_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite, activations = examples(TESTING)
    for check in listed(TESTING, "The conformance suite"):
        if check.startswith("test_"):
            getattr(suite.TestWindowedLlama(), check)(tmp_path)
    assert {layer for layer, _ in activations.found} == {1}
