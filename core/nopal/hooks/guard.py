"""Wrap a plugin's hooks, so that each mistake is reported with the plugin and the hook."""

import difflib
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nopal.errors import InputError, ModelError, NopalError, PluginError
from nopal.graph import ops
from nopal.hooks import specs
from nopal.hooks.results import RESULTS, check_result

Function = Callable[..., Any]
Observer = Callable[[str, str, Any], None]  # told the plugin, the hook and the result

_OFFERED = {hook: list(inspect.signature(getattr(specs, hook)).parameters) for hook in RESULTS}
_UNWRAPPABLE = ("architecture", "claims", "tensor_names", "fused_weights", "dialect")
# These have no default, so nobody need answer.
_OPTIONAL = ("convert", "convert_tower", "adapter_layout", "reranker", "draft_head", "tower")


def guarded(name: str, plugin: object, observer: Observer | None = None) -> SimpleNamespace:
    """Check a module or object, and return a stand-in for it to register with pluggy.

    Each function of the stand-in has its hook's name, and takes all of the hook's arguments.
    """
    version = getattr(plugin, "NOPAL_API", 1)
    if version != specs.API_VERSION:
        raise PluginError(
            f"plugin {name!r} is written for plugin API version {version!r}, but this Nopal "
            f"supports version {specs.API_VERSION}; upgrade whichever is older"
        )
    if isinstance(plugin, type):
        raise PluginError(f"plugin {name!r} is a class; give a module or an instance")
    hooks = {}
    for attribute, function in _functions(plugin):
        if not hasattr(function, "nopal_impl"):
            if attribute in RESULTS and _is_own(function, plugin):
                raise PluginError(f"plugin {name!r}, hook {attribute!r}: it lacks @hookimpl")
            continue
        hook = _option(function, "specname") or attribute
        if hook not in RESULTS:
            close = difflib.get_close_matches(hook, RESULTS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the hooks are {', '.join(RESULTS)}"
            raise PluginError(f"plugin {name!r} implements an unknown hook {hook!r}; {hint}")
        taken = inspect.signature(function).parameters
        if (
            problem := "it is implemented twice"
            if hook in hooks
            else _misuse(hook, function, taken)
        ):
            raise PluginError(f"plugin {name!r}, hook {hook!r}: {problem}")
        hooks[hook] = _guard(name, hook, function, list(taken), observer)
    if not hooks:
        raise PluginError(f"plugin {name!r} has no function marked with @hookimpl")
    return SimpleNamespace(**hooks)


def _functions(plugin: object) -> Iterator[tuple[str, Function]]:
    """Properties are not run. A callable that is no function counts if it is marked."""
    own = vars(plugin) if type(plugin) is ModuleType else {}
    for attribute in dir(plugin):
        found = (
            own[attribute] if attribute in own else inspect.getattr_static(plugin, attribute, None)
        )
        if isinstance(found, FunctionType | staticmethod | classmethod) or (
            callable(found) and inspect.getattr_static(found, "nopal_impl", None) is not None
        ):
            yield attribute, getattr(plugin, attribute)


def _is_own(function: Function, plugin: object) -> bool:
    """Whether the plugin defines the function, rather than importing it for its own use."""
    if not isinstance(plugin, ModuleType):
        return True
    return f"{function.__module__}.".startswith(f"{plugin.__name__}.")


def _option(function: Any, key: str) -> Any:
    options = function.nopal_impl  # a dict or an object, by pluggy's version
    return options.get(key) if isinstance(options, Mapping) else getattr(options, key)


def _misuse(hook: str, function: Function, taken: Mapping[str, inspect.Parameter]) -> str | None:
    offered = _OFFERED[hook]
    for argument, parameter in taken.items():
        if argument not in offered or parameter.kind is parameter.POSITIONAL_ONLY:
            return f"there is no argument {argument!r}; it may take ({', '.join(offered)})"
    for option in ("hookwrapper", "tryfirst", "trylast"):
        if _option(function, option):
            return f"{option} is not supported; the order is fixed, and wrappers use wrapper=True"
    wraps, yields = _option(function, "wrapper"), inspect.isgeneratorfunction(function)
    if (wraps or yields) and hook in _UNWRAPPABLE:
        return "this hook cannot be wrapped; return an answer of your own"
    if yields and not wraps:
        return "it yields, so it needs @hookimpl(wrapper=True)"
    if wraps and not yields:
        return "a wrapper must have `result = yield`"
    return None


def _guard(
    name: str, hook: str, function: Function, taken: list[str], observer: Observer | None
) -> Function:
    where = f"plugin {name!r}, hook {hook!r}"

    def call(args: tuple[Any, ...]) -> Any:
        given = dict(zip(_OFFERED[hook], args, strict=True))
        return function(**{argument: given[argument] for argument in taken})

    def accept(result: Any, args: tuple[Any, ...]) -> Any:
        scope = args[-1] if args else None  # the graph hooks end with their layer or model
        check_result(hook, result, None if "convert" in hook else getattr(scope, "config", None))
        if observer is not None:
            observer(name, hook, result)
        return result

    def plain(*args: Any) -> Any:
        with _blamed(where):
            result = call(args)
            return None if result is None else accept(result, args)

    def wrapper(*args: Any) -> Generator[None, Any, Any]:
        with _blamed(where):
            result = yield from _once(call(args))
            return None if result is None and hook in _OPTIONAL else accept(result, args)

    wraps = inspect.isgeneratorfunction(function)
    stand_in: Function = wrapper if wraps else plain
    vars(stand_in)["__wrapped__"] = getattr(specs, hook)  # pluggy reads the arguments there
    return specs.hookimpl(wrapper=wraps)(stand_in)


def _once(generator: Generator[Any, Any, Any]) -> Generator[None, Any, Any]:
    """Run a wrapper, which must yield exactly once. It is sent the answer below, or its error."""
    try:
        next(generator)
    except StopIteration:
        raise PluginError("it returned before its `yield`; a wrapper yields once") from None
    try:
        try:
            below = yield
        except Exception as error:
            generator.throw(error)
        else:
            generator.send(below)
    except StopIteration as stop:
        return stop.value
    raise PluginError("it yielded twice; a wrapper yields once")


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    """Name the innermost hook in whatever goes wrong."""
    token = ops.building.set(where)
    try:
        yield
    except (Exception, SystemExit) as error:
        if hasattr(error, "nopal_blamed") or isinstance(error, MemoryError):
            raise
        blamed: NopalError
        if isinstance(error, ModelError | InputError):
            blamed = ModelError(f"{error} ({where})")
        elif isinstance(error, PluginError):
            blamed = PluginError(f"{where}: {error}")
        else:
            blamed = PluginError(f"{where}: {type(error).__name__}: {error}{_place(error)}")
        vars(blamed)["nopal_blamed"] = True
        raise blamed from error
    finally:
        ops.building.reset(token)


def _place(error: BaseException) -> str:
    """The hook's own line that failed, since the command line shows no traceback."""
    place, entry = "", error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("nopal", "contextlib"):
            place = place or f" (at {frame.f_code.co_filename}:{entry.tb_lineno})"
        entry = entry.tb_next
    return place
