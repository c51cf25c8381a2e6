"""nopal run"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from nopal.cli import inputs, replies, terminal
from nopal.cli.options import model_options, open_model, together
from nopal.errors import InputError, NopalError

if TYPE_CHECKING:
    from nopal import Model, Stream

# The library's keywords, with its defaults for --help: the type, the default, what it does.
_SAMPLING: dict[str, tuple[type, float, str]] = {
    "temperature": (float, 0.8, "0 always takes the likeliest token."),
    "top_k": (int, 40, "Keep this many tokens; 0 keeps all."),
    "top_p": (float, 0.95, "Keep the likeliest tokens, up to this total."),
    "min_p": (float, 0.05, "Drop tokens under this share of the best's probability."),
    "repeat_penalty": (float, 1, "Above 1, recent tokens become less likely."),
    "repeat_last_n": (int, 64, "How many tokens count as recent."),
    "presence_penalty": (float, 0, "Taken from the logit of a token that has appeared."),
    "frequency_penalty": (float, 0, "The same, for each time that it has."),
}
_PASSED_ON = (*_SAMPLING, "max_tokens", "seed", "logprobs")
_CHAT_ONLY = ("system", "messages", "tools", "tool_choice", "drop_old_turns")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_sampling_options = together(
    *(
        click.option(
            _flag(name),
            *(["--temp"] if name == "temperature" else []),
            type=kind,
            metavar="N" if kind is int else "X",
            help=f"{text}  [default: {default}]",
        )
        for name, (kind, default, text) in _SAMPLING.items()
    )
)


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from a file; - is stdin.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--messages", metavar="FILE", help="The conversation so far, as OpenAI-style JSON.")
@click.option("--tools", metavar="FILE", help="Functions that the model may call, likewise.")
@click.option("--tool-choice", metavar="CHOICE", help="auto, none, required, or a function's name.")
@click.option("--json-schema", metavar="SCHEMA", help="Make the reply fit a file's or this schema.")
@click.option("--drop-old-turns", is_flag=True, help="Leave out turns that overflow the context.")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--special", is_flag=True, help="With --raw, read control tokens in the text.")
@click.option("--bos/--no-bos", default=None, help="Start with BOS.  [default: as the file says]")
@click.option("-n", "--max-tokens", type=int, metavar="N", help="[default: -1, no limit]")
@click.option("-s", "--seed", type=int, metavar="N", help="[default: -1, random]")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this. May be repeated.")
@_sampling_options
@click.option("--json", "as_json", is_flag=True, help="Print the reply and its details as JSON.")
@click.option("--logprobs", type=int, metavar="N", help="--json, with N alternatives to a token.")
@click.option("--stats", is_flag=True, help="Print times, rates and peak RAM on stderr.")
@model_options
def run(
    model: str,
    prompt: str | None,
    file: str | None,
    raw: bool,
    bos: bool | None,
    as_json: bool,
    stats: bool,
    **given: Any,
) -> None:
    """Answer a prompt, or with none, chat on a terminal.

    MODEL is a GGUF file, a Hugging Face folder or repo, or an alias. Text from a pipe or -f comes
    before PROMPT. Only the reply goes to stdout.
    """
    _check_together(given, raw, file)
    as_json = as_json or given["logprobs"] is not None
    stdin_taken = "-" in (given["messages"], given["tools"], given["json_schema"])
    messages = _messages(given.pop("messages"), given.pop("system"))
    options = _reply_options(given, raw, bos)
    answerable = bool(messages) and messages[-1].get("role") in ("user", "tool")
    chatting = prompt is None and file is None and not (raw or answerable) and inputs.on_terminal()
    if chatting and (as_json or "tools" in options):
        raise click.UsageError("--json, --logprobs and --tools need a prompt")
    text = "" if chatting else _prompt(prompt, file, raw, answerable, stdin_taken)
    if text:
        messages.append({"role": "user", "content": text})
    if bos is not None:
        given["overrides"]["tokenizer.ggml.add_bos_token"] = bos
    with open_model(model, **given) as loaded:
        if bos is not None and not raw:
            _check_bos(loaded, bos)
        if chatting:
            from nopal.cli.chat import Chat

            Chat(loaded, messages, options).run()
            return
        if raw:
            stream = loaded.generate(text, stream=True, **options)
        else:
            stream = loaded.chat(messages, stream=True, **options)
        _answer(loaded, stream, as_json=as_json, stats=stats)
        if "response_format" in options and stream.reply.finish_reason == "length":
            raise NopalError("the reply ran out of tokens before the JSON ended; raise -n or -c")


def _check_together(given: dict[str, Any], raw: bool, file: str | None) -> None:
    if raw and (name := next((name for name in _CHAT_ONLY if given[name]), None)):
        raise click.UsageError(f"{_flag(name)} needs the chat template, which --raw turns off")
    if given["special"] and not raw:
        raise click.UsageError(
            "--special needs --raw: in a chat only the template makes control tokens"
        )
    if [file, given["messages"], given["tools"], given["json_schema"]].count("-") > 1:
        raise click.UsageError("only one option can read the standard input")


def _messages(path: str | None, system: str | None) -> list[dict[str, Any]]:
    messages = [] if path is None else inputs.read_json(path, "messages")
    if messages:
        from nopal.text.messages import read_messages

        read_messages(messages)  # now, or a bad last role would pass for a missing prompt
    if system is None:
        return messages
    return [{"role": "system", "content": inputs.argument(system, "--system")}, *messages]


def _reply_options(given: dict[str, Any], raw: bool, bos: bool | None) -> dict[str, Any]:
    """Take the keywords of `chat` or `generate` out of `given`, which leaves those of `load`."""
    options = {name: given.pop(name) for name in _PASSED_ON}
    if options["max_tokens"] == -1:
        options["max_tokens"] = None
    options["stop"] = [inputs.argument(stop, "--stop") for stop in given.pop("stop")]
    if (schema := given.pop("json_schema")) is not None:
        options["response_format"] = {
            "type": "json_schema",
            "json_schema": inputs.read_schema(schema),
        }
    if (tools := given.pop("tools")) is not None:
        options["tools"] = inputs.read_json(tools, "tools")
    if (choice := given.pop("tool_choice")) is not None:
        named = {"type": "function", "function": {"name": choice}}
        options["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    special, drop = given.pop("special"), given.pop("drop_old_turns")
    return options | ({"special": special, "bos": bos} if raw else {"drop_old_turns": drop})


def _prompt(
    prompt: str | None, file: str | None, raw: bool, answerable: bool, stdin_taken: bool
) -> str:
    if file is not None:
        read = inputs.read_file(file)
    else:
        read = "" if stdin_taken else inputs.piped(wait=prompt is None and not answerable)
    read = read.removesuffix("\n") if raw else read.rstrip().lstrip("\n")
    text = "\n\n".join(filter(None, [read, inputs.argument(prompt or "", "the prompt")]))
    if not text and not answerable and not (raw and prompt == ""):  # which starts from BOS alone
        raise click.UsageError("the prompt is empty; give it as an argument, with -f or on a pipe")
    return text


def _check_bos(model: Model, bos: bool) -> None:
    first = model.chat_tokens([{"role": "user", "content": "Hi"}])[:1]
    if (first == [model.tokenizer.bos_id]) != bos:
        raise InputError(
            "--bos cannot be followed: the model has no BOS token"
            if bos
            else "--no-bos cannot be followed: this chat format writes BOS itself; use --raw"
        )


def _answer(model: Model, stream: Stream, *, as_json: bool, stats: bool) -> None:
    if stream.reply.stats.dropped_messages:
        terminal.note(f"Warning: {replies.dropped_line(stream.reply.stats)}")
    if as_json:
        for _ in stream:
            pass
        terminal.show_json(replies.as_json(stream.reply, model.tokenizer))
    else:
        replies.stream_text(stream)
        for call in stream.reply.tool_calls:
            terminal.show_json({"id": call.id, "name": call.name, "arguments": call.arguments})
    reply = stream.reply
    if reply.finish_reason == "length" and replies.used(reply.stats) >= model.context:
        terminal.note(f"Warning: the reply filled the context of {model.context}; raise it with -c")
    if stats:
        terminal.note(replies.stats_line(reply.stats, model.context))
