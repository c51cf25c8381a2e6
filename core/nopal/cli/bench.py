"""`nopal bench`: speed and memory at a few lengths of context."""

from typing import Any

import click

from nopal.cli import terminal
from nopal.cli.options import find_model, lora_option, model_options, with_paths
from nopal.sizes import size_text
from nopal.tools.measuring import measure


def _lengths(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    words = [word.strip() for text in texts for word in text.split(",")]
    for word in words:
        if not word.isdecimal() or int(word) < 1:
            raise click.BadParameter(f"{word!r} is not a number of tokens")
    return sorted({int(word) for word in words})


@click.command()
@click.argument("model")
@click.option(
    "-p",
    "--lengths",
    multiple=True,
    default=["100,1000"],
    show_default=True,
    callback=_lengths,
    metavar="N,...",
    help="Tokens of context to prefill.",
)
@click.option(
    "-n",
    "--decode",
    type=click.IntRange(1),
    default=32,
    show_default=True,
    help="Tokens to decode after them.",
)
@click.option(
    "-r",
    "--rounds",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="The figures are medians of these.",
)
@click.option("--profile", is_flag=True, help="Also give the time of each stage.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@lora_option
@model_options
def bench(
    model: str,
    lengths: list[int],
    decode: int,
    rounds: int,
    profile: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure MODEL's time to first token, prefill, decode and peak RAM, on random tokens."""
    report = measure(find_model(model), with_paths(options), lengths, decode, rounds, profile)
    (terminal.show_json if as_json else _show)(report)


def _show(report: dict[str, Any]) -> None:
    terminal.show(
        "{kernels} kernels, {threads} threads; loaded in {load_seconds:.2f} s; "
        "memory reads at {read_gb_per_second:.1f} GB/s\n".format_map(report)
    )
    header = ("context", "first token", "prefill", "decode", "reading", "peak RAM")
    rows = [
        (
            run["context"],
            f"{run['first_token_seconds']:.3f} s",
            f"{run['prefill_tokens_per_second']:.1f} tok/s",
            f"{run['decode_tokens_per_second']:.1f} tok/s",
            f"{run['decode_gb_per_second']:.1f} GB/s ({run['share_of_read_rate']:.0%})",
            size_text(run["peak_ram_bytes"]),
        )
        for run in report["runs"]
    ]
    terminal.show_table([header, *rows])
    costs = ", ".join(f"{n} cost {cost:.2f}x" for n, cost in report["step_costs"].items())
    terminal.show(f"\nThat is without speculation. Against a step of one token, steps of {costs}.")
    if (guessed := report["speculation"]) and guessed["decode_rate"]:
        terminal.show(
            "With it, on open text: {decode_rate:.1f} tok/s; {accepted_tokens} of {drafted_tokens} "
            "guesses were accepted, in {generated_tokens} tokens.".format_map(guessed)
        )
    terminal.show("Ways to read, as for NOPAL_READ (streams, near and far prefetch):")
    ways = report["reading"].items()
    terminal.show_table(
        [(size, *(f"{k} {v}" for k, v in by.items())) for size, by in ways if by], "  "
    )
    for run in report["runs"]:
        if phases := run.get("profile"):
            terminal.show(f"\nMilliseconds for each token, at a context of {run['context']}:")
            cells = [
                (
                    name,
                    *(
                        f"{1e3 * p[name]:.4f} ({p[name] / sum(p.values()):.0%})"
                        for p in phases.values()
                    ),
                )
                for name in phases["decode"]
            ]
            terminal.show_table([("stage", *phases), *cells], "  ")
