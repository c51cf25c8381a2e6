"""What form a reply may take: free text, JSON, a tool call, or the model's choice among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nopal.errors import InputError
from nopal.runtime.prompts import Prompter
from nopal.sampling.formats import Schema, plain_schema, response_schema
from nopal.sampling.grammar import Constraint, call_grammar, value_grammar
from nopal.sampling.options import ReplySettings
from nopal.text import ChatTemplate, ToolSyntax
from nopal.text.messages import Tool, read_tools

_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """With a `syntax`, the reply may be a call, and with a `constraint` too it must be.

    Once the model has shown which it means to write, `if_call` or `if_text` takes over, if given.
    """

    opening: Sequence[int] = ()  # ids that follow the prompt, as if the model had written them
    constraint: Constraint | None = None
    syntax: ToolSyntax | None = None
    names: frozenset[str] = frozenset()
    max_calls: int | None = None
    if_call: "Plan | None" = None
    if_text: "Plan | None" = None


def text_plan(prompter: Prompter, settings: ReplySettings) -> Plan:
    schema = response_schema(settings.response_format)
    if schema is None:
        return Plan()
    if settings.stop:
        raise InputError("stop cannot be used with response_format, since it could cut the JSON")
    return Plan(constraint=prompter.grammars.constraint(value_grammar(schema), "response_format"))


def chat_plan(
    prompter: Prompter, settings: ReplySettings, given: Any, choice: Any, parallel: bool
) -> tuple[Plan, ChatTemplate, list[Tool]]:
    """The plan, with the template and the tools to write the prompt with."""
    text, template, tools = text_plan(prompter, settings), prompter.template, read_tools(given)
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if choice == "none" or (choice in (None, "auto") and not tools):
        return text, template, []
    if choice in (None, "auto"):
        plan = Plan(
            syntax=template.tool_syntax,  # if it has none, the template refuses the tools
            names=frozenset(functions),
            max_calls=None if parallel else 1,
            if_text=text if text.constraint else None,
        )
        if plan.syntax and any(function.get("strict") for function in functions.values()):
            plan = replace(plan, if_call=_forced(prompter, plan.syntax, functions))
        return plan, template, tools
    if choice != "required":
        name = _chosen(choice)
        if name not in functions:
            raise InputError(f"tool_choice names {name!r}, which is not in tools")
        functions = {name: functions[name]}
    if not functions:
        raise InputError('tool_choice is "required", but there are no tools')
    template = template.with_generic_tools()
    assert template.tool_syntax is not None
    return _forced(prompter, template.tool_syntax, functions), template, tools


def _chosen(choice: Any) -> str:
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function")
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            return name
    raise InputError(
        'tool_choice must be "auto", "none", "required" or '
        '{"type": "function", "function": {"name": NAME}}'
    )


def _forced(prompter: Prompter, syntax: ToolSyntax, functions: Mapping[str, Any]) -> Plan:
    schemas = {name: _arguments(name, function) for name, function in functions.items()}
    if len(schemas) == 1:
        ((name, schema),) = schemas.items()
        opening, grammar = syntax.open_call(name), value_grammar(schema)
    else:
        opening, grammar = syntax.open_call(), call_grammar(schemas)
    constraint = prompter.grammars.constraint(grammar, "tools")
    return Plan(opening=opening, constraint=constraint, syntax=syntax, names=frozenset(schemas))


def _arguments(name: str, function: Mapping[str, Any]) -> Schema:
    schema = plain_schema(function.get("parameters") or {"properties": {}}, f"the tool {name!r}")
    if schema.setdefault("type", "object") != "object":
        raise InputError(f'the parameters of the tool {name!r} must have the type "object"')
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_OBJECT and type(listed) is dict and type(required) is list
    if plain and all(str(key) in schema["properties"] for key in required):
        schema["additionalProperties"] = False  # a function takes no arguments that it did not list
    return schema
