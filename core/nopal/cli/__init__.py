"""The `nopal` command. A subcommand's module is imported only when it is run."""

import os
import signal
import sys
import warnings
from importlib import import_module
from types import TracebackType
from typing import Any

import click

from nopal import host
from nopal.cli import terminal
from nopal.errors import NopalError

__all__ = ["main"]

# Name: where the command is, and its line in `nopal --help`.
_COMMANDS = {
    "run": ("run.run", "Answer a prompt, or chat on a terminal."),
    "serve": ("serve.serve", "Serve models over HTTP, with a chat page."),
    "batch": ("batch.batch", "Answer a file of requests in OpenAI's Batch format."),
    "embed": ("embed.embed", "Turn texts into vectors."),
    "rerank": ("rerank.rerank", "Sort documents by how well they answer a query."),
    "tokenize": ("tokenize.tokenize", "Show the tokens of a text."),
    "pull": ("pull.pull", "Download or update a model."),
    "list": ("listing.list_models", "Show the downloaded models and the aliases."),
    "rm": ("rm.rm", "Delete a model that Nopal downloaded or converted."),
    "convert": ("convert.convert", "Convert a Hugging Face model to a GGUF."),
    "inspect": ("inspect.inspect", "Show a model's metadata, tensors, memory and graph."),
    "perplexity": ("perplexity.perplexity", "Measure what a quantization costs."),
    "bench": ("bench.bench", "Measure a model's speed and memory."),
    "list-archs": ("list_archs.list_archs", "Show the installed plugins."),
    "new-plugin": ("new_plugin.new_plugin", "Start a plugin for a new architecture."),
    "check": ("check.check", "Find where a model first differs from transformers."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name][0].split(".")
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        """Every way in which a command can end."""
        terminal.set_encodings()
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                result = super().invoke(ctx)
            sys.stdout.flush()  # so that a closed pipe or a full disk is met here
        except KeyboardInterrupt:
            if sys.stderr.isatty():
                terminal.note()
            ctx.exit(128 + signal.SIGINT)
        except (NopalError, OSError, MemoryError) as error:
            _drop_output()
            if isinstance(error, OSError) and host.is_closed_pipe(error):
                ctx.exit(141)  # as a shell reports SIGPIPE
            raise click.ClickException(terminal.harmless(str(error) or "out of memory")) from error
        except click.ClickException as error:
            if (message := terminal.harmless(error.format_message())) == error.format_message():
                raise
            if isinstance(error, click.UsageError):
                raise click.UsageError(message, error.ctx) from error
            raise click.ClickException(message) from error
        except Exception:
            sys.excepthook = _show_traceback
            raise
        return result


def _drop_output() -> None:
    """If stdout takes no more, keep Python from trying it again, and complaining, at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    terminal.note(f"Warning: {terminal.printable(message)}")


def _show_traceback(_: object, error: BaseException, __: TracebackType | None) -> None:
    import traceback

    terminal.note("".join(traceback.format_exception(error)).rstrip())


@click.group(
    "nopal",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="nopal", message="nopal %(version)s")
def main() -> None:
    """Run GGUF language models on the CPU.

    \b
    Try: nopal run smollm2 "What is the capital of France?"
    """
