"""A mistake in a plugin is reported at load, with the names of the plugin and the hook."""

import textwrap
from types import ModuleType

import pytest

import nopal
from nopal.testing import tiny_model

PLAIN, WRAPPER = "@hookimpl\ndef ", "@hookimpl(wrapper=True)\ndef "
# The source, the hook that must be named, and what else the message must say.
MISTAKES = [
    (PLAIN + "feedforward(x): return x", "feedforward", "did you mean 'feed_forward'?"),
    (PLAIN + "zzz(): pass", "zzz", "the hooks are architecture, claims"),
    ("def rope(layer): pass", "rope", "lacks @hookimpl"),
    (PLAIN + "rope(config): pass", "rope", "no argument 'config'; it may take (layer)"),
    ("@hookimpl(tryfirst=True)\ndef rope(): pass", "rope", "tryfirst is not supported"),
    (PLAIN + "rope(): return (yield)", "rope", "needs @hookimpl(wrapper=True)"),
    (WRAPPER + "rope(): pass", "rope", "must have `result = yield`"),
    (WRAPPER + "rope(): yield; yield", "rope", "yielded twice"),
    (WRAPPER + "rope(): return; yield", "rope", "returned before its `yield`"),
    (WRAPPER + "block(): yield", "block", "returned None; expected a Value"),
    (WRAPPER + "tensor_names(): return (yield)", "tensor_names", "cannot be wrapped"),
    (PLAIN + "rope(): return 1e4", "rope", "the float 10000.0; expected a Rope"),
    (PLAIN + "load_config(): return {}", "load_config", "expected a Config"),
    (PLAIN + "tensor_names(): return {'q': 1}", "tensor_names", "a dict of role to name"),
    (PLAIN + "fused_weights(): return {'a': {'q': (0, 8)}}", "fused_weights", "role to range"),
    (PLAIN + "project_qkv(x): return x, x", "project_qkv", "a tuple of three Values"),
    (PLAIN + "tokenizer(): return 'gpt2'", "tokenizer", "expected a Tokenizer"),
    (PLAIN + "chat_template(): return '{{ x }}'", "chat_template", "expected a ChatTemplate"),
    (PLAIN + "logits(x): return x", "logits", "64 wide; expected 512"),
    (PLAIN + "feed_forward(x, layer): return layer.linear(x, 'up')", "feed_forward", "96 wide"),
    (PLAIN + "project_qkv(x, layer): return x, x, layer.linear(x, 'v')", "project_qkv", "and 32"),
    (PLAIN + "rope(): return Rope.from_base(1e4, 32, 'halves')", "rope", "a head has only 16"),
    (PLAIN + "block(x, layer): return ops.add(x, layer.linear(x, 'k'))", "block", "in width"),
    (PLAIN + "block(x, layer): return layer.norm(x, 'extra')", "block", "lacks the tensor extra"),
    (PLAIN + "attention(x): return ops.activate(x, 'swish')", "attention", "one of silu"),
    (PLAIN + "attention(x): return x + x", "attention", "TypeError"),
    (PLAIN + "embed(): raise SystemExit(3)", "embed", "(at cholla.py:3)"),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model("llama").write(tmp_path_factory.mktemp("mistakes") / "model.gguf")


def module(source, name="cholla"):
    plugin = ModuleType(name)
    source = "from nopal.plugin import *\n" + textwrap.dedent(source)
    exec(compile(source, f"{name}.py", "exec"), vars(plugin))
    return plugin


def refusal(path, **options):
    with pytest.raises(nopal.NopalError) as caught:
        nopal.load(path, threads=1, **options)
    return str(caught.value)


@pytest.mark.parametrize(("source", "hook", "problem"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_the_plugin_and_the_hook_are_named(path, source, hook, problem):
    message = refusal(path, plugins=[module(source)])
    assert "plugin 'cholla'" in message
    assert f"hook '{hook}'" in message
    assert problem in message
    assert "'core'" not in message


@pytest.mark.parametrize(
    "source",
    [
        "fused_weights(): return {'q': {'q': range(32), 'k': range(32, 96)}}",
        "fused_weights(): return {'q': {'q': range(32), 'k': range(32, 64)}}",
        "tensor_names(): return {'q': 'blk.{layer}.query'}",
    ],
)
def test_a_wrong_table_is_traced_to_its_author(path, source):
    message = refusal(path, plugins=[module(PLAIN + source)])
    assert "'cholla'" in message
    assert f"hook '{source.partition('(')[0]}'" in message


def test_a_wrapper_is_not_blamed_for_the_plugin_inside_it(path):
    inner = module(PLAIN + "rope(): return 1 / 0")
    outer = module(WRAPPER + "rope(): return (yield)", "bystander")
    message = refusal(path, plugins=[inner, outer])
    assert message.startswith("plugin 'cholla', hook 'rope': ZeroDivisionError")
    assert "bystander" not in message


@pytest.mark.parametrize(
    ("function", "problem"), [("x[:, :3]", "returned shape"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_custom_op_that_fails_while_running(path, function, problem):
    plugin = module(WRAPPER + f"attention(): return ops.custom(lambda x: {function}, (yield))")
    with (
        nopal.load(path, threads=1, plugins=[plugin]) as model,
        pytest.raises(nopal.PluginError, match=f"plugin 'cholla', hook 'attention'.*{problem}"),
    ):
        model.session().eval([1, 2])


def test_an_unsupported_api_version(path):
    source = PLAIN + "rope(): pass\nNOPAL_API = "
    message = refusal(path, plugins=[module(source + "2")])
    assert "plugin 'cholla' is written for plugin API version 2" in message
    assert "supports version 1" in message
    nopal.load(path, threads=1, plugins=[module(source + "1")]).close()


def test_what_is_no_plugin(path):
    assert "'cholla' has no function marked" in refusal(path, plugins=[module("")])
    assert "needs the hook 'architecture'" in refusal(path, arch=module(PLAIN + "claims(): pass"))
    orphan = module(PLAIN + "architecture(): return Architecture('cholla', '', extends='absent')")
    assert "'cholla' extends 'absent', which is not available" in refusal(path, arch=orphan)
    assert "no extension is named 'absent'" in refusal(path, plugins=["absent"])
