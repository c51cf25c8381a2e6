"""What form a reply may take: free text, a format, a tool call, or the model's choice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nopal.errors import InputError
from nopal.runtime.prompts import Prompter
from nopal.sampling.calls import call_grammar, call_opening
from nopal.sampling.formats import read_format
from nopal.sampling.grammar import Constraint
from nopal.sampling.lark import value_grammar
from nopal.sampling.options import ReplySettings
from nopal.sampling.schemas import Schema, read_schema
from nopal.text import ThoughtSyntax
from nopal.text.messages import Tool, read_tools
from nopal.text.thoughts import Place
from nopal.text.tools import Functions


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """With `functions`, the reply may be a call, and if `forced` it must be."""

    text: Constraint | None = None  # what an answer in text must fit
    spaced: bool = False  # whether a space that is no part of it may come first
    parse: Callable[[str], Any] = lambda text: None
    functions: Functions | None = None
    call: Constraint | None = None  # what calls must fit
    forced: bool = False
    opening: Sequence[int] = ()  # starts such a call, as if the model had written it
    max_calls: int | None = None
    thoughts: ThoughtSyntax | None = None
    place: Place = "start"
    new_message: bool = False  # or else it goes on with a text


def text_plan(prompter: Prompter, settings: ReplySettings, begun: str = "") -> ReplyPlan:
    """`begun` is the start of the answer, which the prompt already has."""
    format = read_format(settings.response_format)
    if format is None:
        return ReplyPlan()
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
    tools = read_tools(given)
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    mode, names = _chosen(choice)
    if missing := [name for name in names or () if name not in functions]:
        raise InputError(f"tool_choice names {missing[0]!r}, which is not in tools")
    if names is not None:
        functions = {name: functions[name] for name in names}
    if mode == "none" or (mode == "auto" and not functions):
        return text, []
    if not functions:
        raise InputError('tool_choice is "required", but there are no tools')
    forced, several = mode != "auto", parallel and mode != "one"
    plan = ReplyPlan(forced=True) if forced else text
    plan = replace(plan, functions=functions, max_calls=None if several else 1)
    if forced or any(function.get("strict") for function in functions.values()):
        opening = call_opening(prompter.template.call_syntaxes[0], list(functions))
        plan = replace(plan, call=_calls(prompter, functions, forced, several), opening=opening)
    return plan, tools


def _chosen(choice: Any) -> tuple[str, list[str] | None]:
    """The mode, which is "one" for a named function, and the names if they are limited."""
    match choice:
        case None | "auto" | "none" | "required":
            return choice or "auto", None
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            chosen = [_chosen(tool) for tool in listed]
            if all(each == "one" for each, _ in chosen):
                return mode, [name for _, names in chosen for name in names or ()]
        case {"function": {"name": str(name)}} if choice.get("type", "function") == "function":
            return "one", [name]
    raise InputError(
        'tool_choice must be "auto", "none", "required", '
        '{"type": "function", "function": {"name": NAME}}, or {"type": "allowed_tools", '
        '"allowed_tools": {"mode": "auto" or "required", "tools": [such functions]}}'
    )


def _calls(prompter: Prompter, functions: Functions, forced: bool, several: bool) -> Constraint:
    """A strict function's schema is always enforced; another's if it can be, in a forced call."""

    def constraint(grammar: str, schemas: Mapping[str, Schema | None]) -> Constraint:
        named = {f"the tool {name!r}": schema for name, schema in schemas.items() if schema}
        return prompter.grammars.constraint(grammar, "tools", named)

    def enforced(names: Sequence[str]) -> Constraint:
        schemas = {
            name: _schema(name, f) if name in names else None for name, f in functions.items()
        }
        return constraint(
            call_grammar(prompter.template.call_syntaxes[0], schemas, several), schemas
        )

    def can_enforce(name: str) -> bool:
        try:
            constraint(value_grammar(_schema(name, functions[name])), {})
        except InputError:
            return False
        return True

    strict = [name for name, function in functions.items() if function.get("strict")]
    if not forced:
        return enforced(strict)
    try:
        return enforced(list(functions))
    except InputError:
        if len(functions) == 1 or (
            usable := [n for n in functions if n in strict or can_enforce(n)]
        ) == list(functions):
            raise
    return enforced(usable)


def _schema(name: str, function: Mapping[str, Any]) -> Schema:
    schema = read_schema(function.get("parameters") or {"properties": {}}, f"the tool {name!r}")
    if schema.setdefault("type", "object") != "object":
        raise InputError(f'the parameters of the tool {name!r} must have the type "object"')
    return schema
