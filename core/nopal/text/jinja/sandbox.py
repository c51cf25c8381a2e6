"""Run a stranger's Jinja as transformers would, but with bounded time and memory.

Jinja's sandbox keeps a template from Python's internals. On top of it, every expression that makes
a value and every turn of a loop is rewritten to report to the budget.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.debug  # which Jinja would import at the first error, perhaps as a thread forks
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer
from markupsafe import escape

from nopal.errors import InputError, ModelError
from nopal.text.jinja import operations
from nopal.text.jinja.budget import MAX_CALL_DEPTH, Budget, LimitError, budget

MAX_SOURCE_CHARS = 1 << 16


class Template:
    """`name` is what its errors call it."""

    def __init__(self, source: str, name: str) -> None:
        self._name = name
        if len(source) > MAX_SOURCE_CHARS:
            raise ModelError(
                f"{name} has {len(source)} characters; the limit is {MAX_SOURCE_CHARS}"
            )
        try:
            environment = _Environment()
            tree = _Metering().visit(environment.parse(source))
            self._compiled = environment.from_string(
                tree.set_environment(environment).set_lineno(1)
            )
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"{name} has an error on line {error.lineno}: {error}") from error
        except Exception as error:
            raise ModelError(f"{name} cannot be compiled: {error!s:.200}") from error

    def render(self, /, **variables: Any) -> str:
        token = budget.set(Budget(len(variables["messages"])))
        try:
            return self._compiled.render(variables)
        except _RefusalError as error:
            raise InputError(f"{self._name} refuses these messages: {error}") from None
        except (LimitError, SecurityError, RecursionError) as error:
            raise ModelError(f"{self._name} was stopped: {error!s:.200}") from None
        except Exception as error:
            kind = type(error).__name__
            raise ModelError(f"{self._name} failed with {kind}: {error!s:.200}") from error
        finally:
            budget.reset(token)


class _RefusalError(Exception):
    pass


def _raise_exception(message: Any) -> NoReturn:
    raise _RefusalError(str(message)[:500].encode(errors="ignore").decode())


def _strftime_now(format: str) -> str:
    if len(format) > 100:
        raise LimitError("its date format is too long")
    return datetime.now().strftime(format)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds can change, so it has no size to count


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _through(filter: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, filter, [], [], None, None, lineno=node.lineno)


def _end_early(loop: nodes.For) -> None:
    """Templates search with a flag, `{% if not ns.found %}`, where Python would break.

    Once a turn does nothing because of such a flag, no later one can do anything. Searching the
    whole conversation for each message would take a time that grows with its square.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=item), body=[nodes.If() as only], else_=[], test=None
        ):
            flag = only.test.node if isinstance(only.test, nodes.Not) else only.test
            match flag:
                case nodes.Getattr(node=nodes.Name(name=owner)) if owner not in (item, "loop"):
                    if not only.body:
                        only.body = [nodes.Break()]
                    elif not only.elif_ and not only.else_:
                        only.else_ = [nodes.Break()]


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, nodes.For):
            _end_early(node)
        super().generic_visit(node)
        if isinstance(node, nodes.EvalContextModifier):
            raise SecurityError("autoescape is not available")
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_text", child) for child in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("_charge", nodes.Const(None))))
            node.test = node.test and _through("_charge", node.test)  # type: ignore[arg-type]
            node.iter = _through("_items", node.iter)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _through("list", node.dyn_args)
        if isinstance(node, nodes.List | nodes.Dict | nodes.Concat | nodes.Compare):
            return _through("_charge", node)
        if isinstance(node, nodes.Tuple) and node.ctx == "load":
            return _through("_charge", node)
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("_charge", node)
        return node


def _text(value: Any) -> str:
    if not isinstance(value, str):
        budget.get().size(value)
    return budget.get().charge(str(value))


def _items(value: Any) -> Any:
    budget.get().expect(operations.FILTERS["list"](value))
    return value


def _metered(function: Callable[..., Any], estimate: operations.Estimate) -> Callable[..., Any]:
    """Wrap a filter. Asking for the context also keeps Jinja from running it as it compiles."""
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", "")

    @jinja2.pass_context
    def filter(context: Context, /, value: Any, *args: Any, **kwargs: Any) -> Any:
        spent = budget.get()
        if estimate is operations.FILTERS["join"] and not isinstance(value, str):
            value = list(value)
        for argument in (value, *args, *kwargs.values()):
            spent.size(argument)
        spent.expect(estimate(value, *args, **kwargs))
        offered = {
            "context": context,
            "eval_context": context.eval_ctx,
            "environment": context.environment,
        }
        first = [offered[wants]] if wants else []
        result = function(*first, value, *args, **kwargs)
        if isinstance(result, Iterator) and not isinstance(result, LoopContext):
            return iter(spent.charge(list(result)))
        return spent.charge(result)

    return filter


def _metered_test(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context
    def test(context: Context, /, value: Any, *args: Any, **kwargs: Any) -> Any:
        budget.get().tick()
        if name in ("odd", "even", "divisibleby") and isinstance(value, str):
            raise TypeError(f"{name} needs a number")  # on a string, their % would format it
        first = [context.environment] if hasattr(function, "jinja_pass_arg") else []
        return function(*first, value, *args, **kwargs)

    return test


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "/", "//", "%", "**"))

    def __init__(self) -> None:
        extensions: list[Any] = [_Generation, "jinja2.ext.loopcontrols"]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions
        )
        # Markup strings have methods that are not metered, so no filter may return one.
        plain = dict.fromkeys(("e", "escape"), lambda value: str(escape(value)))
        filters: dict[str, Any] = self.filters | plain | {"safe": str, "tojson": operations.tojson}
        self.filters = {
            name: _metered(filters[name], estimate) for name, estimate in operations.FILTERS.items()
        } | {
            "_charge": jinja2.pass_context(lambda _, value: budget.get().charge(value)),
            "_items": jinja2.pass_context(lambda _, value: _items(value)),
            "_text": jinja2.pass_context(lambda _, value: _text(value)),
        }
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered_test(name, test) for name, test in tests.items()}
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str):
            return attr in operations.STRING_METHODS
        if isinstance(obj, dict | list | tuple):
            return attr in operations.CONTAINER_METHODS or attr in ("grouper", "list")
        ours = isinstance(obj, Namespace | LoopContext | Cycler | jinja2.Undefined)
        return ours and super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it may not use {attribute!r} of a {type(obj).__name__}")

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped is None:
            return None

        def format(*args: Any, **kwargs: Any) -> str:
            budget.get().expect(operations.formatted(value.__self__, *args, **kwargs))
            return wrapped(*args, **kwargs)

        return format

    def getitem(self, obj: Any, argument: Any) -> Any:
        budget.get().tick()
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget.get().expect(operations.operator(operator, left, right))
        return budget.get().charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        spent = budget.get()
        given = {k: v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars")}
        if isinstance(owner := getattr(function, "__self__", None), str):
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            spent.expect(operations.STRING_METHODS[function.__name__](owner, *args, **given))
        elif isinstance(function, LoopContext):
            args = tuple(map(_items, args))
        if len(args) > 2 or not all(isinstance(a, str | int) for a in (*args, *given.values())):
            spent.size((args, given))  # a macro can keep its extra arguments as a container
        if spent.depth >= MAX_CALL_DEPTH:
            raise LimitError(f"its calls nest more than {MAX_CALL_DEPTH} deep")
        spent.depth += 1
        try:
            return spent.charge(super().call(context, function, *args, **kwargs))
        finally:
            spent.depth -= 1
