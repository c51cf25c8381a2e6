"""The built-in plugins have no privileges, and the core does not know them."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

from nopal.text.pre_tokenizers import KNOWN

ROOT = Path(__file__).parents[2]
PUBLIC = ("nopal.plugin", "nopal.plugin.text", "nopal.plugin.convert")
FAMILY = re.compile(r"(?<!o)llama|mi[sx]tral|phi_?\d|qwen|gemma|lfm2|gpt.oss|nomic", re.IGNORECASE)
# GGUF's own words: its names for kinds of vocabulary and for pre-tokenizers, and an enum.
FORMAT_WORDS = {"llama", "gemma4", "LlamaFileType", *KNOWN}
# Only the code that reads or writes those may use them.
FORMAT_FILES = ("text/", "convert/", "testing/tiny.py")


def private_names(source, package):
    """What the source takes from Nopal, or from another plugin, that is not exported."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            found.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", None) or alias.name
                if module in PUBLIC:
                    if alias.name not in (module, *import_module(module).__all__):
                        found.append(alias.name)
                elif module.startswith("nopal") and module.partition(".")[0] != package:
                    found.append(module)
    return found


def family_words(source):
    """The words of the code, its strings included, that name a family. Comments may."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return {word for word in re.findall(r"[\w-]+", ast.unparse(tree)) if FAMILY.search(word)}


@pytest.mark.parametrize("package", sorted(ROOT.glob("plugins/*/nopal_*")), ids=lambda p: p.name)
def test_a_built_in_plugin_uses_only_public_names(package):
    paths = list(package.rglob("*.py"))
    assert paths
    for path in paths:
        assert private_names(path.read_text("utf-8"), package.name) == [], path


def test_the_core_names_no_architecture():
    core = ROOT / "core" / "nopal"
    found = {}
    for path in core.rglob("*.py"):
        name = path.relative_to(core).as_posix()
        allowed = FORMAT_WORDS if name.startswith(FORMAT_FILES) else set()
        if words := family_words(path.read_text("utf-8")) - allowed:
            found[name] = words
    assert found == {}


def test_the_kernels_name_no_architecture():
    paths = list((ROOT / "native").rglob("*.[ch]"))
    assert paths
    code = {p: re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", p.read_text("utf-8")) for p in paths}
    assert [path for path, text in code.items() if FAMILY.search(text)] == []


def test_the_searches_find_what_they_look_for():
    source = """
import nopal.engine, nopal_mine.chat
from nopal.plugin import hookimpl, specs
from nopal_llama import rope
if layer._build.architecture == "phi3": pass
"""
    assert private_names(source, "nopal_mine") == ["nopal.engine", "specs", "nopal_llama", "_build"]
    assert family_words(source) == {"nopal_llama", "phi3"}
