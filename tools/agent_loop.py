"""Run an agent's loop on a real model, through `nopal serve` and the openai client.

    python tools/agent_loop.py MODEL [--only NAME...] [-- FLAGS FOR THE SERVER]

Each case runs whole and streamed, greedily, and the two replies must be the same. A case fails if
the model answers wrongly too, so read what a failure prints before blaming Nopal.
"""

import argparse
import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import openai

Json = dict[str, Any]
Ask = Callable[..., Json]
MARKUP = re.compile(r"</?(think|response|tool_call)>|<\|")


def tool(name: str, description: str, **properties: str) -> Json:
    listed = {key: {"type": kind} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": listed, "required": [*listed]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


WEATHER = tool("get_weather", "The weather in a city", city="string")
TOOLS = [WEATHER, tool("add", "Add two numbers", a="integer", b="integer")]
STRICT = [{**each, "function": {**each["function"], "strict": True}} for each in TOOLS]
OSLO, ROME = (("get_weather", {"city": city}) for city in ("Oslo", "Rome"))
BOTH = "Get the weather in Oslo and in Rome."


def user(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def calls(message: Json) -> list[tuple[str, Any]]:
    functions = (call["function"] for call in message["tool_calls"])
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def free(ask: Ask) -> bool:
    """The model chooses to call, and then uses the result."""
    messages = user("What is the weather in Oslo?")
    reply = ask(messages, tools=TOOLS)
    if calls(reply) != [OSLO]:
        return False
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "17 C, sun"}
    answer = ask([*messages, reply, result], tools=TOOLS)
    return "17" in answer["content"] and not answer["tool_calls"]


def required(ask: Ask) -> bool:
    reply = ask(user("What is 1234 plus 4321?"), tools=TOOLS, tool_choice="required")
    return calls(reply) == [("add", {"a": 1234, "b": 4321})]


def named(ask: Ask) -> bool:
    choice = {"type": "function", "function": {"name": "get_weather"}}
    return calls(ask(user("I am going to Rome."), tools=TOOLS, tool_choice=choice)) == [ROME]


def several(ask: Ask) -> bool:
    """Two calls, whose results come back in the other order."""
    reply = ask(user(BOTH), tools=TOOLS, tool_choice="required")
    if calls(reply) != [OSLO, ROME]:
        return False
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(reply["tool_calls"], ("3 C", "28 C"), strict=True)
    ]
    answer = ask([*user(BOTH), reply, *reversed(results)], tools=TOOLS)
    return bool(re.search(r"(?s)Oslo\D*3\b.*Rome\D*28", answer["content"]))


def one_of_several(ask: Ask) -> bool:
    reply = ask(user(BOTH), tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    return calls(reply) == [OSLO]


def strict(ask: Ask) -> bool:
    return calls(ask(user("What is the weather in Oslo?"), tools=STRICT)) == [OSLO]


def no_thought(ask: Ask) -> bool:
    reply = ask(user("Name the capital of France, in one word."))
    return "Paris" in reply["content"] and not reply["reasoning_content"]


def thought(ask: Ask) -> bool:
    reply = ask(user("What is 2 + 3? Be brief."), think=True)
    return "5" in reply["content"] and bool(reply["reasoning_content"])


def schema_after_thought(ask: Ask) -> bool:
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    shape = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("Give the sum of 2 and 3 in JSON."),
    ]
    reply = ask(messages, think=True, response_format=shape)
    return json.loads(reply["content"]) == {"sum": 5} and bool(reply["reasoning_content"])


CASES = [free, required, named, several, one_of_several, strict]
CASES += [no_thought, thought, schema_after_thought]


def complete(
    client: openai.OpenAI, stream: bool, messages: list[Json], think: bool = False, **options: Any
) -> Json:
    options |= {"model": client.models.list().data[0].id, "messages": messages, "temperature": 0}
    options |= {"max_tokens": 500 if think else 100}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": think}}
    message: Json = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
    if stream:
        chunks = client.chat.completions.create(stream=True, **options)
        parts = [choice.delta.model_dump() for chunk in chunks for choice in chunk.choices]
    else:
        parts = [client.chat.completions.create(**options).choices[0].message.model_dump()]
    for part in parts:
        for key in "content", "reasoning_content":
            message[key] += part.get(key) or ""
        for call in part["tool_calls"] or ():
            if call["id"]:
                function = {"name": call["function"]["name"], "arguments": ""}
                message["tool_calls"] += [
                    {"id": call["id"], "type": "function", "function": function}
                ]
            message["tool_calls"][-1]["function"]["arguments"] += (
                call["function"]["arguments"] or ""
            )
    return message


def attempt(case: Callable[[Ask], bool], client: openai.OpenAI, stream: bool) -> tuple[bool, Any]:
    """Whether the case passed, and all that the model said."""
    said = []

    def ask(messages: list[Json], **options: Any) -> Json:
        reply = complete(client, stream, messages, **options)
        said.append([reply["reasoning_content"], reply["content"]])
        said[-1] += calls(reply)
        return reply

    try:
        return case(ask) and not MARKUP.search(str(said)), said
    except (ValueError, openai.APIError) as error:
        return False, [*said, repr(error)]


@contextmanager
def served(model: str, flags: list[str]) -> Iterator[openai.OpenAI]:
    command = [sys.executable, "-m", "nopal", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            for line in server.stderr:
                if found := re.search(r"http://127\.0\.0\.1:\d+", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("the server did not start")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield openai.OpenAI(base_url=f"{found[0]}/v1", api_key="none", timeout=3600)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=[case.__name__ for case in CASES])
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given = parser.parse_args(sys.argv[1:split])
    cases = [case for case in CASES if not given.only or case.__name__ in given.only]
    passed = 0
    with served(given.model, sys.argv[split + 1 :]) as client:
        for case in cases:
            (whole, said), (streamed, pieces) = (attempt(case, client, s) for s in (False, True))
            passed += whole + (streamed and pieces == said)
            print(f"{case.__name__}: whole {whole}, streamed {streamed}, same {pieces == said}")
            print(f"  {said}" + f"\n  {pieces}" * (pieces != said), flush=True)
    print(f"{passed} of {2 * len(cases)} passed")
    sys.exit(passed < 2 * len(cases))


if __name__ == "__main__":
    main()
