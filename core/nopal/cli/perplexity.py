"""nopal perplexity"""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import click

from nopal.cli import inputs, terminal
from nopal.cli.options import lora_option, model_options, open_model

WINDOW = 512


@click.command()
@click.argument("model")
@click.option("-f", "--file", metavar="TEXT", required=True, help="The text file; - is stdin.")
@click.option("--against", metavar="OTHER", help="A finer copy of the model, to compare with.")
@click.option(
    "-n",
    "--max-tokens",
    type=click.IntRange(1),
    metavar="N",
    help="Use only the text's first N tokens.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@model_options
@lora_option
def perplexity(
    model: str,
    file: str,
    against: str | None,
    max_tokens: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure perplexity, and with --against, KL divergence and top-token agreement.

    The text is scored in windows of 512 tokens, or of -c. --kv-type and --lora apply to MODEL
    alone, so a model against itself shows what that cache costs, or what that adapter changes.
    """
    from nopal.tools.perplexity import score

    text = inputs.read_file(file)
    with ExitStack() as stack:
        loaded, reference = stack.enter_context(open_model(model, **options)), None
        if against is not None:
            options.pop("lora", None)
            reference = stack.enter_context(open_model(against, **options | {"kv_type": "f16"}))
        window = options["context"] or min(WINDOW, loaded.context, (reference or loaded).context)
        result = score(
            loaded, text, window=window, limit=max_tokens, reference=reference, progress=_count
        )
    if as_json:
        terminal.show_json(asdict(result), indent=2)
        return
    rows = [
        ("Tokens predicted", f"{result.tokens}, in windows of {window}"),
        ("Perplexity", f"{result.perplexity:.3f}"),
    ]
    if other := result.reference:
        change = result.perplexity / other.perplexity - 1
        rows += [
            ("Reference's perplexity", f"{other.perplexity:.3f}"),
            ("Change", f"{change:+.2%}"),
            ("KL divergence, mean", f"{other.kl_mean:.5f}"),
            ("KL divergence, 99th percentile", f"{other.kl_99th_percentile:.5f}"),
            ("Top-token agreement", f"{other.top_token_agreement:.1%}"),
        ]
    terminal.show_table(rows)


def _count(done: int, total: int) -> None:
    if sys.stderr.isatty():
        click.echo(
            f"\r{done} of {total} tokens" if done < total else "\r\x1b[K", nl=False, err=True
        )
