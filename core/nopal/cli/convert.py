"""nopal convert"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING

import click

from nopal import sources
from nopal.checks import real
from nopal.cli.progress import progress_bars, size_text
from nopal.cli.terminal import printable
from nopal.convert import atomic
from nopal.convert.folder import SNR_FLOOR, TYPES
from nopal.sources.names import Name, identify

if TYPE_CHECKING:
    from nopal.convert.quality import Report

WORST_SHOWN = 5


@click.command()
@click.argument("source")
@click.argument("output", metavar="OUT.gguf", type=click.Path(path_type=Path))
@click.option(
    "--type",
    "kind",
    type=click.Choice(TYPES, case_sensitive=False),
    metavar="|".join(TYPES),
    default="Q8_0",
    show_default=True,
    help="The type of the weight matrices.",
)
@click.option("--force", is_flag=True, help="Replace OUT.gguf if it exists.")
@click.option(
    "--snr-floor",
    type=float,
    metavar="DB",
    default=SNR_FLOOR,
    show_default=True,
    help="A tensor whose signal-to-noise ratio is lower gets a finer type.",
)
@click.option("--arch", metavar="NAME", help="The plugin that converts, if several could.")
@click.option("--pre-tokenizer", metavar="NAME", help="The tokenizer.ggml.pre of a byte BPE.")
def convert(
    source: str,
    output: Path,
    kind: str,
    force: bool,
    snr_floor: float,
    arch: str | None,
    pre_tokenizer: str | None,
) -> None:
    """Convert a Hugging Face model to a GGUF, and report the quality.

    SOURCE is a folder or an owner/repo with config.json and safetensors.
    """
    from nopal.convert.pipeline import convert_folder

    real("--snr-floor", snr_floor, 0)
    atomic.check_writable(output, replace=force)  # before a long download, not after
    named = identify(source)
    with progress_bars() as progress:
        report = convert_folder(
            sources.checkpoint_folder(source, progress=progress, arch=arch),
            output,
            kind,
            force=force,
            snr_floor=snr_floor,
            name=named.repo.partition("/")[2] if isinstance(named, Name) else None,
            arch=arch,
            pre_tokenizer=pre_tokenizer,
            progress=progress,
        )
    for line in _lines(report, snr_floor):
        click.echo(printable(line))


def _lines(report: Report, snr_floor: float) -> Iterator[str]:
    counts = Counter(tensor.type for tensor in report.tensors).most_common()
    yield f"Wrote {report.path} ({size_text(report.size)})"
    yield f"Tensors: {', '.join(f'{count} {kind}' for kind, count in counts)}"
    if raised := sum(tensor.raised for tensor in report.tensors):
        yield f"{raised} kept a higher precision, to stay above {snr_floor:g} dB"
    # Exact copies would make every mean SNR infinite, so they are counted and left out.
    lossy = sorted((t for t in report.tensors if math.isfinite(t.snr)), key=lambda t: t.snr)
    yield f"{len(report.tensors) - len(lossy)} are exact" + (
        f"; the other {len(lossy)}:" if lossy else ""
    )
    if not lossy:
        return
    mses, snrs, cosines = zip(*((t.mse, t.snr, t.cosine) for t in lossy), strict=True)
    rows = [
        ("mean", fmean(mses), fmean(snrs), fmean(cosines)),
        ("median", median(mses), median(snrs), median(cosines)),
        *((f"worst: {t.name} ({t.type})", t.mse, t.snr, t.cosine) for t in lossy[:WORST_SHOWN]),
    ]
    width = max(len(row[0]) for row in rows)
    yield ""
    yield f"{'':{width}}  {'MSE':>9}  {'SNR dB':>7}  {'cosine':>8}"
    for label, mse, snr, cosine in rows:
        yield f"{label:{width}}  {mse:9.2e}  {snr:7.1f}  {cosine:8.6f}"
