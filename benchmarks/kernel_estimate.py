"""Estimate the kernels' multiply-adds per cycle on cores that are not at hand, with llvm-mca.

It compiles a kernel set with the build's own flags, cuts out the code that one tile runs for 256
columns, and simulates it. Every load is taken to hit the first cache, so the figures are ceilings;
memory lowers those of decoding the most.

    python benchmarks/kernel_estimate.py --mca llvm-mca-19
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

NATIVE = Path(__file__).resolve().parent.parent / "native"
TYPES = {"Q4_K": 4.5, "Q6_K": 6.5625, "Q8_0": 8.5, "Q4_0": 4.5}  # bits for each weight
MULTIPLY_ADDS = {"sdot": 16, "smmla": 32, "vpdpbusd": 64}
BRANCH = re.compile(r"(j\w+|b\.?\w{0,2}|[ct]bn?z)\s.*?(\.L\w+)$")


@dataclass(frozen=True)
class Core:
    name: str
    family: str
    kernels: str
    peak: int  # int8 multiply-adds a cycle
    gemm: int  # rows times tokens in a tile
    gemv: int  # rows in a tile of one token
    few: int  # and in one of four


CORES = [
    Core("neoverse-n1", "aarch64", "dotprod", 32, 32, 16, 8),
    Core("neoverse-v1", "aarch64", "dotprod", 64, 32, 16, 8),
    Core("neoverse-v1", "aarch64", "i8mm", 128, 32, 16, 8),
    Core("icelake-server", "x86_64", "avx512", 128, 192, 32, 32),
    Core("alderlake", "x86_64", "avxvnni", 64, 96, 32, 16),
]


def assembly(core: Core, folder: Path) -> str:
    build = folder / core.family
    system = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={core.family}"]
    compiler = [
        f"-DCMAKE_C_COMPILER={core.family}-linux-gnu-gcc",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_C_FLAGS=-save-temps=obj",
    ]
    for command in (
        ["-S", str(NATIVE), "-B", str(build), "-DCMAKE_BUILD_TYPE=Release", *system, *compiler],
        ["--build", str(build), "--target", core.kernels],
    ):
        subprocess.run(["cmake", *command], check=True, stdout=subprocess.DEVNULL)
    return next(build.rglob(f"{core.kernels}.c.s")).read_text()


def multiply_adds(lines: list[str]) -> int:
    counts = (MULTIPLY_ADDS.get(line.removeprefix("{vex} ").split()[0], 0) for line in lines)
    return sum(n // (2 if "ymm" in line else 1) for n, line in zip(counts, lines, strict=True))


def tile_trace(text: str, function: str, rows_times_tokens: int) -> list[str]:
    """The instructions of 256 columns: the loop over groups, unrolled, inside its outer loop."""
    body = re.search(rf"^{function}[\w.]*:.*?\.cfi_endproc", text, re.S | re.M)
    assert body, f"{function} is not in the assembly"
    lines = [line.strip() for line in body[0].splitlines() if line.strip()]
    labels = {line.split(":")[0]: i for i, line in enumerate(lines) if line.startswith(".L")}
    jumps = [
        (labels.get(m[2], i), i + 1) for i, line in enumerate(lines) if (m := BRANCH.match(line))
    ]
    loops = [(a, b) for a, b in jumps if a < b - 1 and multiply_adds(lines[a:b])]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0])
    around = [(a, b) for a, b in loops if a <= start and end <= b and (a, b) != (start, end)]
    first, last = min(around, key=lambda loop: loop[1] - loop[0], default=(start, end))
    outside = lines[first:start] + lines[end:last]
    if multiply_adds(lines[start:end]) >= 256 * rows_times_tokens:  # already unrolled
        first, last, outside = start, end, []
    repeats = (256 * rows_times_tokens - multiply_adds(outside)) // multiply_adds(lines[start:end])
    trace = lines[first:start] + lines[start:end] * max(1, repeats) + lines[end:last]
    return [
        line for line in trace if not line.startswith((".", "#", "//")) and not BRANCH.match(line)
    ]


def per_cycle(mca: str, core: Core, trace: list[str]) -> float:
    command = [mca, f"-mtriple={core.family}", f"-mcpu={core.name}", "-iterations=10"]
    report = subprocess.run(
        [*command, "-all-views=false", "-summary-view"],
        input="\n".join(trace),
        capture_output=True,
        text=True,
        check=True,
    )
    cycles = re.search(r"Total Cycles:\s+(\d+)", report.stdout)
    assert cycles, report.stdout
    return 10 * multiply_adds(trace) / int(cycles[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mca", default="llvm-mca", help="version 17 or later knows these cores")
    mca = parser.parse_args().mca
    print("| Core | Kernels | Type | Prefill | Of peak | Decode, bytes | Four tokens |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for core in CORES:
            text = assembly(core, Path(folder))
            for kind, bits in TYPES.items():
                many = tile_trace(text, f"gemm_{kind}", core.gemm)
                one = tile_trace(text, f"gemv1_{kind}", core.gemv)
                prefill, decode = per_cycle(mca, core, many), per_cycle(mca, core, one) * bits / 8
                figures = f"{prefill:.1f} | {prefill / core.peak:.0%} of {core.peak} | {decode:.1f}"
                few = per_cycle(mca, core, tile_trace(text, f"gemv4_{kind}", 4 * core.few))
                figures += f" | {few:.1f}"
                print(f"| {core.name} | {core.kernels} | {kind} | {figures} |")


if __name__ == "__main__":
    main()
