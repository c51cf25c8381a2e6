"""nopal convert"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING

import click

from nopal import sources
from nopal.checks import real
from nopal.cli.progress import progress_bars
from nopal.cli.terminal import printable
from nopal.convert import atomic
from nopal.convert.folder import SNR_FLOOR, TYPES, default_floor
from nopal.errors import ModelError
from nopal.sizes import size_text
from nopal.sources.names import Name, identify

if TYPE_CHECKING:
    from nopal.convert.quality import Report

WORST_SHOWN = 5
FINE = re.compile("FP?16|FP?32|Q8_0", re.IGNORECASE)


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
    help="A tensor whose signal-to-noise ratio is lower gets a finer type. The default is "
    f"{SNR_FLOOR:g}, or 0 for the K types.",
)
@click.option("--lora", metavar="ADAPTER", help="Merge a PEFT folder or repo, or a GGUF adapter.")
@click.option("--threads", "-t", type=int, metavar="N", help="The default is every usable core.")
@click.option("--arch", metavar="NAME", help="The plugin that converts, if several could.")
@click.option("--pre-tokenizer", metavar="NAME", help="The tokenizer.ggml.pre of a byte BPE.")
def convert(
    source: str,
    output: Path,
    kind: str,
    force: bool,
    snr_floor: float | None,
    lora: str | None,
    threads: int | None,
    arch: str | None,
    pre_tokenizer: str | None,
) -> None:
    """Convert or quantize a model to a GGUF, and report the quality.

    SOURCE is a folder or an owner/repo with config.json and safetensors, or a GGUF of type F16,
    BF16 or Q8_0: a file or an owner/repo:TYPE. A checkpoint's image tower goes to mmproj-OUT.gguf.
    """
    from nopal.convert.folder import source_files
    from nopal.convert.pipeline import convert_folder, convert_gguf
    from nopal.convert.tower import convert_tower, tower_conversion

    snr_floor = default_floor(kind) if snr_floor is None else snr_floor
    real("--snr-floor", snr_floor, 0)
    atomic.check_writable(output, replace=force)  # before a long download, not after
    named = identify(source)
    if isinstance(named, Name) and named.quant and not FINE.search(named.quant):
        raise ModelError(
            f"{named} names a GGUF that is already quantized; name the model's F16, BF16 or Q8_0 "
            "file, or the repo of its safetensors"
        )
    tower, seeing = output.with_name(f"mmproj-{output.name}"), None
    with progress_bars() as progress:
        if named.quant if isinstance(named, Name) else not named.is_dir():
            run = partial(convert_gguf, sources.resolve(source, progress=progress))
        else:
            folder = sources.checkpoint_folder(source, progress=progress, arch=arch)
            name = named.repo.partition("/")[2] if isinstance(named, Name) else None
            run = partial(convert_folder, folder, name=name)
            source_files(folder)  # which explains a folder that holds no model
            if tower_conversion(folder, arch):
                atomic.check_writable(tower, replace=force)
                seeing = partial(convert_tower, folder, tower, force=force, arch=arch)
        report = run(
            output,
            kind,
            force=force,
            snr_floor=snr_floor,
            lora=lora,
            threads=threads,
            arch=arch,
            pre_tokenizer=pre_tokenizer,
            progress=progress,
        )
        sees = seeing is not None and seeing(progress=progress)
    for line in _lines(report, snr_floor):
        click.echo(printable(line))
    if sees:
        click.echo(
            printable(f"\nWrote the image tower to {tower} ({size_text(tower.stat().st_size)})")
        )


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
