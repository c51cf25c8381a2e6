"""What form a reply may take: free text, a format, a tool call, or the model's choice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nopal.errors import InputError
from nopal.runtime.prompts import Prompter
from nopal.sampling.formats import read_format
from nopal.sampling.grammar import Constraint
from nopal.sampling.lark import call_grammar, value_grammar
from nopal.sampling.options import ReplySettings
from nopal.sampling.schemas import Schema, read_schema
from nopal.text import ToolSyntax
from nopal.text.messages import Tool, read_tools
from nopal.text.tools import Functions


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """With a `syntax`, the reply may be a call, and if `forced` it must be."""

    text: Constraint | None = None  # what an answer in text must fit
    spaced: bool = False  # whether a space that is no part of it may come first
    parse: Callable[[str], Any] = lambda text: None
    syntax: ToolSyntax | None = None
    functions: Functions | None = None
    call: Constraint | None = None  # what a call must fit, after the opening
    forced: bool = False
    opening: Sequence[int] = ()  # starts a forced call, as if the model had written it
    max_calls: int | None = None
    thought_done: bool = False  # whether the prompt has closed the thought


def text_plan(prompter: Prompter, settings: ReplySettings, begun: str = "") -> ReplyPlan:
    """`begun` is the start of the answer, which the prompt already has."""
    format = read_format(settings.response_format)
    if format is None:
        return ReplyPlan()
    if settings.stop:
        raise InputError("stop cannot be used with response_format, since it could cut the reply")
    schemas = {} if format.schema is None else {"response_format": format.schema}
    constraint = prompter.grammars.constraint(format.grammar, "response_format", schemas)
    if begun and not constraint.adopt(prompter.grammars.tokenize(begun)):
        raise InputError("the message to continue does not fit response_format")
    return ReplyPlan(
        text=constraint,
        spaced=format.spaced and not begun,
        parse=lambda text: format.parse(begun + text),
    )


def chat_plan(
    prompter: Prompter, text: ReplyPlan, given: Any, choice: Any, parallel: bool
) -> tuple[ReplyPlan, list[Tool]]:
    """The plan, and the tools to write the prompt with."""
    tools, syntax = read_tools(given), prompter.calls
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if choice == "none" or (choice in (None, "auto") and not tools):
        return text, []
    if choice in (None, "auto"):
        plan = replace(text, syntax=syntax, functions=functions, max_calls=None if parallel else 1)
        if any(function.get("strict") for function in functions.values()):
            schemas = _schemas(functions)
            grammar = call_grammar(syntax, schemas, whole=True, several=parallel)
            plan = replace(plan, call=_constraint(prompter, grammar, schemas))
        return plan, tools
    if choice != "required":
        name = _chosen(choice)
        if name not in functions:
            raise InputError(f"tool_choice names {name!r}, which is not in tools")
        functions = {name: functions[name]}
    if not functions:
        raise InputError('tool_choice is "required", but there are no tools')
    schemas = _schemas(functions)
    if len(schemas) == 1:
        ((name, schema),) = schemas.items()
        opening, grammar = syntax.open_call(name), value_grammar(schema)
    else:
        opening, grammar = syntax.open_call(), call_grammar(syntax, schemas)
    call = _constraint(prompter, grammar, schemas)
    plan = ReplyPlan(syntax=syntax, functions=functions, call=call, forced=True, opening=opening)
    return plan, tools


def _chosen(choice: Any) -> str:
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function")
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            return name
    raise InputError(
        'tool_choice must be "auto", "none", "required" or '
        '{"type": "function", "function": {"name": NAME}}'
    )


def _constraint(prompter: Prompter, grammar: str, schemas: Mapping[str, Schema]) -> Constraint:
    named = {f"the tool {name!r}": schema for name, schema in schemas.items()}
    return prompter.grammars.constraint(grammar, "tools", named)


def _schemas(functions: Functions) -> dict[str, Schema]:
    schemas = {}
    for name, function in functions.items():
        given = function.get("parameters") or {"properties": {}}
        schemas[name] = schema = read_schema(given, f"the tool {name!r}")
        if schema.setdefault("type", "object") != "object":
            raise InputError(f'the parameters of the tool {name!r} must have the type "object"')
    return schemas
