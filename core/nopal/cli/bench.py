"""`nopal bench`: speed and memory at a few lengths of context."""

import random
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from time import perf_counter
from typing import Any

import click

import nopal
from nopal.cli import terminal
from nopal.cli.options import find_model, model_options
from nopal.cli.replies import peak_ram
from nopal.engine import Engine, top_k
from nopal.engine.bandwidth import read_rate
from nopal.engine.memory import size_text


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
    path = find_model(model)
    start = perf_counter()
    with nopal.load(path, **options) as loaded:
        engine, vocab = loaded._engine, loaded._network.config.vocab
        report: dict[str, Any] = {
            "model": str(path),
            "kernels": engine.isa,
            "threads": engine.threads,
            "load_seconds": perf_counter() - start,
        }
        if lengths[-1] + decode > engine.context:
            raise nopal.ContextError(lengths[-1] + decode, engine.context)
        ids = random.Random(0).choices(range(vocab), k=lengths[-1] + decode)
        engine.sequence().eval(ids[:2])  # starts the threads
        runs = [_measure(engine, ids[:n], ids[n : n + decode], rounds, profile) for n in lengths]
    # Last, and with the model closed, so that its buffer is in nobody's peak.
    report["read_gb_per_second"] = read_rate(engine.threads) / 1e9
    for run in runs:
        run["share_of_read_rate"] = run["decode_gb_per_second"] / report["read_gb_per_second"]
    (terminal.show_json if as_json else _show)(report | {"runs": runs})


def _measure(
    engine: Engine, prompt: list[int], rest: list[int], rounds: int, profile: bool
) -> dict[str, Any]:
    def stages() -> AbstractContextManager[dict[str, float]]:
        return engine.profile() if profile else nullcontext({})

    prefills, firsts, decodes = [], [], []
    for _ in range(rounds):
        sequence = engine.sequence()
        with stages() as prefill_stages:
            start = perf_counter()
            logits = sequence.eval(prompt)
            prefills.append(perf_counter() - start)
            top_k(logits, 1)
            firsts.append(perf_counter() - start)
        with stages() as decode_stages:
            start = perf_counter()
            for token in rest:
                sequence.eval([token])
            decodes.append(perf_counter() - start)
        sequence.close()
    rate = len(rest) / median(decodes)
    run: dict[str, Any] = {
        "context": len(prompt),
        "first_token_seconds": median(firsts),
        "prefill_tokens_per_second": len(prompt) / median(prefills),
        "decode_tokens_per_second": rate,
        "decode_gb_per_second": rate * engine.decode_bytes(len(prompt) + len(rest) // 2) / 1e9,
        "peak_ram_bytes": peak_ram(),
    }
    if profile:  # of the last round
        run["profile"] = {
            "prefill": _for_each_token(prefill_stages, prefills[-1], len(prompt)),
            "decode": _for_each_token(decode_stages, decodes[-1], len(rest)),
        }
    return run


def _for_each_token(stages: dict[str, float], total: float, tokens: int) -> dict[str, float]:
    stages = stages | {"outside the stages": total - sum(stages.values())}
    return {name: seconds / tokens for name, seconds in stages.items()}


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
