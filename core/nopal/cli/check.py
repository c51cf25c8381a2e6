"""nopal check"""

import math
from pathlib import Path

import click

from nopal.cli import terminal
from nopal.cli.options import file_options, find_model
from nopal.files import ModelFile
from nopal.hooks.scopes import Stage
from nopal.tools.debug.compare import TOKENS, TOLERANCE, Comparison, compare
from nopal.tools.debug.stages import SUSPECTS


@click.command()
@click.argument("model")
@click.option(
    "--against",
    metavar="HF_FOLDER",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The same model, as transformers saves it.",
)
@click.option(
    "-n", "--tokens", type=int, metavar="N", help=f"How many random ids.  [default: {TOKENS}]"
)
@click.option(
    "--tolerance",
    type=float,
    default=TOLERANCE,
    show_default=True,
    help="The largest relative error that a stage may have.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every stage's error.")
@file_options
def check(
    model: str,
    against: Path,
    tokens: int | None,
    tolerance: float,
    as_json: bool,
    arch: str | None,
    plugins: tuple[str, ...],
    overrides: dict[str, object],
) -> None:
    """Name the first layer and stage where a model differs from transformers.

    The status is 1 if one does. Both sides use the file's rounded weights, so a quantized file
    is held to the same tolerance. It needs the `check` extra: torch and transformers.
    """
    with ModelFile(find_model(model), overrides) as file:
        result = compare(
            file, against, arch=arch, plugins=plugins, tokens=tokens, tolerance=tolerance
        )
    if as_json:
        terminal.show_json(_report(result), indent=2)
    else:
        _show(result)
    if result.first is not None:
        click.get_current_context().exit(1)


def _report(result: Comparison) -> dict[str, object]:
    def entry(stage: Stage) -> dict[str, object]:
        error = result.errors[stage]
        error_or_null = error if math.isfinite(error) else None
        return {"layer": stage[0], "stage": stage[1], "error": error_or_null}

    return {
        "first": result.first and entry(result.first),
        "tokens": result.tokens,
        "tolerance": result.tolerance,
        "stages": list(map(entry, result.errors)),
        "stages_not_compared": result.unseen,
        "unmatched_tensors": result.strangers,
        "untested": result.untested,
    }


def _show(result: Comparison) -> None:
    first = result.first
    if first is not None:  # what follows it differs as a consequence
        stages = list(result.errors)
        end = stages.index(first)
        rows = [(_name(s), f"{result.errors[s]:.1e}") for s in stages[max(end - 8, 0) : end + 1]]
        terminal.show_table([("STAGE", "RELATIVE ERROR"), *rows])
        terminal.show()
    if result.unseen:
        terminal.show(f"No counterpart was found in transformers for: {', '.join(result.unseen)}.")
    if strangers := result.strangers:
        more = f" and {len(strangers) - 3} more" if len(strangers) > 3 else ""
        names = terminal.printable(", ".join(strangers[:3]))
        terminal.show(f"No tensor in the folder matches {names}{more}. Check the conversion.")
    if first is not None:
        terminal.show(f"First difference: {_name(first)}. Look at {SUSPECTS[first[1]]}.")
        return
    for feature in result.untested:
        terminal.show(f"Not tested: {feature}. Raise --tokens to pass it.")
    terminal.show(
        f"All {len(result.errors)} stages agree on {result.tokens} tokens. "
        f"The largest relative error is {max(result.errors.values()):.1e}."
    )


def _name(stage: Stage) -> str:
    return stage[1] if stage[0] is None else f"layer {stage[0]}, {stage[1]}"
