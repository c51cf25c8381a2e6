"""nopal run"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from nopal.cli import inputs, replies, settings, terminal
from nopal.cli.options import lora_option, model_options, open_model
from nopal.cli.settings import flag, number_options
from nopal.errors import InputError, NopalError
from nopal.sampling.options import NUMBERS

if TYPE_CHECKING:
    from nopal import Model, Stream

_FORMATS = ("json_schema", "regex", "choice", "grammar")
_MAY_READ_STDIN = ("messages", "tools", "json_schema", "grammar")
_CHAT_ONLY = (
    *("system", "image", "messages", "tools", "tool_choice", "drop_old_turns"),
    *("think", "template_option", "continue_final_message", "chat_template"),
)


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from a file; - is stdin.")
@click.option("--image", multiple=True, metavar="FILE", help="Show it this. May be repeated.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--messages", metavar="FILE", help="The conversation so far, as OpenAI-style JSON.")
@click.option("--tools", metavar="FILE", help="Functions that the model may call, likewise.")
@click.option("--tool-choice", metavar="CHOICE", help="auto, none, required, or a function's name.")
@click.option("--json-schema", metavar="SCHEMA", help="Make the reply fit a file's or this schema.")
@click.option("--regex", metavar="PATTERN", help="Make the reply match this.")
@click.option("--choice", multiple=True, metavar="TEXT", help="Make it one of these. Repeat it.")
@click.option("--grammar", metavar="FILE", help="Make it follow a GBNF or Lark grammar.")
@click.option(
    "--think/--no-think",
    default=None,
    help="Think first, on stderr.  [default: as the template says]",
)
@click.option(
    "--template-option",
    multiple=True,
    metavar="KEY=VALUE",
    help="A variable for the chat template, as JSON or text. May be repeated.",
)
@click.option(
    "--continue-final-message",
    is_flag=True,
    help="Go on with the assistant's message that ends --messages.",
)
@click.option("--drop-old-turns", is_flag=True, help="Leave out turns that overflow the context.")
@click.option("--raw", is_flag=True, help="Continue the text, with no chat template.")
@click.option("--special", is_flag=True, help="With --raw, read control tokens in the text.")
@click.option("--bos/--no-bos", default=None, help="Start with BOS.  [default: as the file says]")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this. May be repeated.")
@number_options
@click.option("--json", "as_json", is_flag=True, help="Print the reply and its details as JSON.")
@click.option("--logprobs", type=int, metavar="N", help="--json, with N alternatives to a token.")
@click.option("--stats", is_flag=True, help="Print times, counts and peak RAM on stderr.")
@model_options
@lora_option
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
    before PROMPT. Only the reply goes to stdout. A model's own sampling defaults come before those
    shown here.
    """
    _check_together(given, raw, file)
    as_json = as_json or given["logprobs"] is not None
    stdin_taken = any(given[name] == "-" for name in _MAY_READ_STDIN)
    messages = _messages(given.pop("messages"), given.pop("system"))
    images = [inputs.image_part(path) for path in given.pop("image")]
    options = _reply_options(given, raw, bos)
    continuing = "continue_final_message" in options
    if continuing and (prompt is not None or file is not None or images or not messages):
        raise click.UsageError("--continue-final-message takes --messages, and no prompt")
    answerable = continuing or (bool(messages) and messages[-1].get("role") in ("user", "tool"))
    chatting = prompt is None and file is None and not (raw or answerable) and inputs.on_terminal()
    if chatting and (as_json or "tools" in options):
        raise click.UsageError("--json, --logprobs and --tools need a prompt")
    if file is not None:
        read: str | None = inputs.read_file(file)
    else:
        read = "" if stdin_taken else inputs.piped(wait=prompt is None and not answerable)
    text = "" if chatting else _prompt(read or "", prompt, raw, answerable)
    if text or (images and not chatting):
        messages = inputs.asking(messages, text, images)
    if bos is not None:
        given["overrides"]["tokenizer.ggml.add_bos_token"] = bos
    with open_model(model, bool(images), **given) as loaded:
        if bos is not None and not raw:
            _check_bos(loaded, bos)
        if chatting:
            from nopal.cli.chat import TerminalChat

            TerminalChat(loaded, messages, options, images).run()
            return
        if raw:
            stream = loaded.generate(text, stream=True, **options)
        else:
            stream = loaded.chat(messages, stream=True, **options)
        _answer(loaded, stream, as_json=as_json, stats=stats)
    if read is None:
        inputs.check_late()
    if "response_format" in options and stream.reply.finish_reason == "length":
        what = "the JSON" if "json_schema" in options["response_format"] else "its format"
        raise NopalError(f"the reply ran out of tokens before {what} ended; raise -n or -c")


def _check_together(given: dict[str, Any], raw: bool, file: str | None) -> None:
    if raw and (name := next((name for name in _CHAT_ONLY if given.get(name)), None)):
        raise click.UsageError(f"{flag(name)} needs the chat template, which --raw turns off")
    if given["special"] and not raw:
        raise click.UsageError(
            "--special needs --raw: in a chat only the template makes control tokens"
        )
    if [file, *(given[name] for name in _MAY_READ_STDIN)].count("-") > 1:
        raise click.UsageError("only one option can read the standard input")
    if len(formats := [flag(name) for name in _FORMATS if given[name] not in (None, ())]) > 1:
        raise click.UsageError(f"a reply has one format; give only one of {', '.join(formats)}")


def _messages(path: str | None, system: str | None) -> list[dict[str, Any]]:
    messages = [] if path is None else inputs.read_json(path, "messages")
    if messages:
        from nopal.text.messages import UnreadImages, read_messages

        # Now, or a bad last role would pass for a missing prompt.
        read_messages(messages, UnreadImages())
    if system is None:
        return messages
    return [{"role": "system", "content": inputs.argument(system, "--system")}, *messages]


def _reply_options(given: dict[str, Any], raw: bool, bos: bool | None) -> dict[str, Any]:
    """Take the keywords of `chat` or `generate` out of `given`, which leaves those of `load`."""
    options: dict[str, Any] = {name: settings.number(name, given.pop(name)) for name in NUMBERS}
    options["logprobs"] = given.pop("logprobs")
    options["stop"] = [inputs.argument(stop, "--stop") for stop in given.pop("stop")]
    if format := _format(*map(given.pop, _FORMATS)):
        options["response_format"] = format
    if (think := given.pop("think")) is not None and not raw:
        options["think"] = think
    if pairs := given.pop("template_option"):
        options["template_options"] = dict(map(_template_option, pairs))
    if given.pop("continue_final_message"):
        options["continue_final_message"] = True
    if (tools := given.pop("tools")) is not None:
        options["tools"] = inputs.read_json(tools, "tools")
    if (choice := given.pop("tool_choice")) is not None:
        named = {"type": "function", "function": {"name": choice}}
        options["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    special, drop = given.pop("special"), given.pop("drop_old_turns")
    return options | ({"special": special, "bos": bos} if raw else {"drop_old_turns": drop})


def _format(
    schema: str | None, regex: str | None, choices: tuple[str, ...], grammar: str | None
) -> dict[str, Any] | None:
    if schema is not None:
        return {"type": "json_schema", "json_schema": inputs.read_schema(schema)}
    if regex is not None:
        return {"type": "regex", "regex": inputs.argument(regex, "--regex")}
    if choices:
        return {"type": "choice", "choices": [inputs.argument(c, "--choice") for c in choices]}
    return None if grammar is None else {"type": "grammar", "grammar": inputs.read_file(grammar)}


def _template_option(pair: str) -> tuple[str, Any]:
    key, equals, value = inputs.argument(pair, "--template-option").partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{pair!r} is not KEY=VALUE", param_hint="--template-option")
    return key, settings.json_or_text(value)


def _prompt(read: str, prompt: str | None, raw: bool, answerable: bool) -> str:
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
