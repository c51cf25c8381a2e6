"""Conversations rewritten for formats that cannot take them as they are."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, groupby

from nopal.text.messages import Message, Tool, to_json
from nopal.text.tools import ToolSyntax


def with_valid_ids(messages: Sequence[Message], syntax: ToolSyntax) -> list[Message]:
    return [
        replace(
            message,
            tool_calls=tuple(replace(c, id=syntax.call_id(c.id)) for c in message.tool_calls),
            tool_call_id=message.tool_call_id and syntax.call_id(message.tool_call_id),
        )
        for message in messages
    ]


def as_plain_turns(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation with its tools in the system text, and calls and results as text."""
    turns: list[tuple[Message, list[str]]] = []
    names: dict[str, str] = {}
    after_result = False
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        texts = [message.content]
        texts += (to_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
        if message.role == "tool":
            name = names.get(message.tool_call_id, message.name or "the function")
            texts = [f"Result of {name}: {message.content}"]
        if after_result and message.role in ("tool", "user"):  # many formats insist on taking turns
            turns[-1][1].extend(texts)
        elif message.role == "tool":
            turns.append((Message("user", ""), texts))
        else:
            turns.append((replace(message, tool_calls=()), texts))
        after_result = message.role == "tool"
    if tools:
        if turns[0][0].role != "system":
            turns.insert(0, (Message("system", ""), []))
        turns[0][1].append(
            "You can call these functions:\n"
            + "".join(f"{to_json(tool['function'])}\n" for tool in tools)
            + 'To call one, reply with JSON alone: {"name": "its name", "arguments": {...}}'
        )
    return [replace(turn, content="\n\n".join(filter(None, texts))) for turn, texts in turns]


def system_as_user(messages: Sequence[Message]) -> list[Message]:
    """Put system text at the start of the next user turn, or else at the end of the last one."""
    turns: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message.role == "system":
            waiting += filter(None, [message.content])
        elif message.role == "user":
            turns.append(replace(message, content="\n\n".join([*waiting, message.content])))
            waiting = []
        else:
            turns.append(message)
    if waiting or not turns:
        last = [turns.pop().content] if turns and turns[-1].role == "user" else []
        turns.append(Message("user", "\n\n".join([*last, *waiting])))
    return turns


def taking_turns(messages: Sequence[Message]) -> list[Message]:
    """With each speaker's runs joined, and the user first."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last.role == message.role != "tool" and not last.tool_calls:
            runs[-1].append(message)
        else:
            runs.append([message])
    turns = [
        replace(run[-1], content="\n\n".join(m.content for m in run if m.content)) for run in runs
    ]
    first = next((index for index, turn in enumerate(turns) if turn.role != "system"), None)
    if first is not None and turns[first].role == "assistant":
        turns.insert(first, Message("user", ""))
    return turns


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """With each of several calls in a turn of its own, just before its result."""
    turns: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message.role != "tool":
            turns += waiting.values()
            waiting = {}
        if len(message.tool_calls) > 1:
            turns.append(replace(message, tool_calls=()))
            waiting = {c.id: Message("assistant", "", (c,)) for c in message.tool_calls}
            continue
        if call := waiting.pop(message.tool_call_id, None):
            if turns[-1].role == "assistant":  # what was said goes with the first call
                call = replace(turns.pop(), tool_calls=call.tool_calls)
            turns.append(call)
        turns.append(message)
    return [*turns, *waiting.values()]


def one_system_turn(messages: Sequence[Message]) -> list[Message]:
    """With the system messages at the start joined."""
    count = next((n for n, m in enumerate(messages) if m.role != "system"), len(messages))
    text = "\n\n".join(message.content for message in messages[:count] if message.content)
    return [replace(messages[0], content=text), *messages[count:]] if count else list(messages)


def results_in_order(messages: Sequence[Message]) -> list[Message]:
    """With results straight after the turn that called for them, in the order of its calls.

    Most templates show no ids. Some clients send each call, and the text beside them, as a message
    of its own.
    """
    turns: list[Message] = []
    places: dict[str, int] = {}
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if not is_result:
            turns += run
            continue
        start = len(turns)
        while start and turns[start - 1].role == "assistant":
            start -= 1
        said = list(dropwhile(lambda message: not message.tool_calls, turns[start:]))
        if said:
            calls = tuple(call for message in said for call in message.tool_calls)
            places = {call.id: place for place, call in enumerate(calls)}
            turns[-len(said) :] = [
                replace(
                    said[0],
                    content="\n\n".join(m.content for m in said if m.content),
                    reasoning="\n\n".join(m.reasoning for m in said if m.reasoning),
                    tool_calls=calls,
                )
            ]
        turns += sorted(run, key=lambda result: places.get(result.tool_call_id, len(places)))
    return turns
