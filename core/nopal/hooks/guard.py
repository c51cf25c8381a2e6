"""Wrap a plugin's hooks, so that each mistake is reported with the plugin and the hook."""

import difflib
import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from nopal.errors import InputError, ModelError, NopalError, PluginError
from nopal.graph import ops
from nopal.graph.config import Config
from nopal.graph.rope import Rope
from nopal.graph.values import Value
from nopal.hooks import specs
from nopal.hooks.conversion import Conversion
from nopal.text import ChatTemplate, Tokenizer

Observer = Callable[[str, str], None]  # told the plugin and the hook of each answer


def _mapping(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and fits(item) for key, item in value.items()
    )


def _is(kind: type) -> tuple[str, Callable[[Any], bool]]:
    return f"a {kind.__name__}", lambda result: isinstance(result, kind)


RESULTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "architecture": (
        "an Architecture made of strings",
        lambda r: (
            isinstance(r, specs.Architecture)
            and all(isinstance(text, str) for text in (r.name, r.summary, r.extends or ""))
            and _mapping(r.aliases, lambda target: isinstance(target, str))
        ),
    ),
    "claims": _is(bool),
    "load_config": _is(Config),
    "tensor_names": ("a dict of role to name", lambda r: _mapping(r, lambda n: isinstance(n, str))),
    "fused_weights": (
        "a dict of role to a dict of role to range",
        lambda r: _mapping(r, lambda p: _mapping(p, lambda x: type(x) is range and x.step == 1)),
    ),
    "rope": _is(Rope),
    "project_qkv": (
        "a tuple of three Values",
        lambda r: type(r) is tuple and len(r) == 3 and all(isinstance(x, Value) for x in r),
    ),
    **dict.fromkeys(("attention", "feed_forward", "embed", "block", "logits"), _is(Value)),
    "tokenizer": _is(Tokenizer),
    "chat_template": _is(ChatTemplate),
    "convert": _is(Conversion),
}


def guarded(name: str, plugin: object, observer: Observer | None = None) -> SimpleNamespace:
    """Check a module or object, and return a stand-in for it to register with pluggy."""
    version = getattr(plugin, "NOPAL_API", 1)
    if version != specs.API_VERSION:
        raise PluginError(
            f"plugin {name!r} is written for plugin API version {version!r}, but this Nopal "
            f"supports version {specs.API_VERSION}; upgrade whichever is older"
        )
    hooks = {}
    for attribute, function in inspect.getmembers(plugin, inspect.isroutine):
        options = getattr(function, "nopal_impl", None)
        if options is not None:
            hook = getattr(options, "specname", None) or attribute
            if isinstance(options, Mapping):
                hook = options.get("specname") or attribute
            _check_signature(name, hook, function)
            hooks[attribute] = _guard(name, hook, function, observer)
        elif attribute in RESULTS and function.__module__ == getattr(plugin, "__name__", None):
            raise PluginError(f"plugin {name!r}, hook {attribute!r}: it lacks @hookimpl")
    if not hooks:
        raise PluginError(f"plugin {name!r} has no function marked with @hookimpl")
    return SimpleNamespace(**hooks)


def _check_signature(name: str, hook: str, function: Callable[..., Any]) -> None:
    if hook not in RESULTS:
        close = difflib.get_close_matches(hook, RESULTS, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the hooks are {', '.join(RESULTS)}"
        raise PluginError(f"plugin {name!r} implements an unknown hook {hook!r}; {hint}")
    offered = inspect.signature(getattr(specs, hook)).parameters
    if unknown := [p for p in inspect.signature(function).parameters if p not in offered]:
        raise PluginError(
            f"plugin {name!r}, hook {hook!r}: there is no argument {unknown[0]!r}; "
            f"it may take ({', '.join(offered)})"
        )


def _guard(
    name: str, hook: str, function: Callable[..., Any], observer: Observer | None
) -> Callable[..., Any]:
    where = f"plugin {name!r}, hook {hook!r}"

    def accept(result: Any, *, required: bool) -> Any:
        wanted, fits = RESULTS[hook]
        if result is None and not required:
            return None
        if not fits(result):
            raise PluginError(f"it returned {type(result).__name__}; expected {wanted}")
        if observer is not None:
            observer(name, hook)
        return result

    @functools.wraps(function)
    def plain(*args: Any) -> Any:
        with _blamed(where):
            return accept(function(*args), required=False)

    @functools.wraps(function)
    def wrapper(*args: Any) -> Generator[Any, Any, Any]:
        with _blamed(where):
            result = yield from function(*args)
            if hook in ("tensor_names", "fused_weights"):  # a wrapper sees every answer
                return [accept(answer, required=True) for answer in list(result)]
            return accept(result, required=hook != "convert")

    return wrapper if inspect.isgeneratorfunction(function) else plain


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    """Name the innermost hook in whatever goes wrong."""
    token = ops.building.set(where)
    try:
        yield
    except (Exception, SystemExit) as error:
        if getattr(error, "blamed", False):
            raise
        blamed: NopalError
        if isinstance(error, ModelError | InputError):
            blamed = ModelError(f"{error} ({where})")
        elif isinstance(error, PluginError):
            blamed = PluginError(f"{where}: {error}")
        else:
            blamed = PluginError(f"{where}: {type(error).__name__}: {error}")
        vars(blamed)["blamed"] = True
        raise blamed from error
    finally:
        ops.building.reset(token)
