"""Time and memory at one and ten times the usual size: python benchmarks/scaling.py MODEL

Each job has a fresh process, whose peak memory is taken from after the model is loaded. Linux only.
"""

import argparse
import multiprocessing
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nopal


def kib(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def sample(size: int, alphabet: str) -> str:
    return "".join(random.Random(0).choices(alphabet, k=size))


def measure(name: str, threads: int | None, job: str, size: int) -> tuple[float, float]:
    """Seconds, and the growth of peak memory in MiB."""
    with nopal.load(name, threads=threads) as model:
        model.generate("Hello", max_tokens=1)
        work: Callable[[], object]
        if job == "prefill":
            ids = model.tokenizer.encode(sample(8 * size, "etaoinshr  "))[:size]
            work = partial(model.session().eval, ids)
        else:
            text = sample(size, "etaoinshr" if job == "tokenize one word" else "etaoinshr  ")
            work = partial(model.tokenizer.encode, text)
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        before, start = kib("VmRSS"), time.perf_counter()
        work()
        return time.perf_counter() - start, (kib("VmHWM") - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--tokens", type=int, default=512, help="in the usual prompt")
    parser.add_argument("--characters", type=int, default=100_000, help="in the usual text")
    options = parser.parse_args()
    jobs = dict.fromkeys(("tokenize words", "tokenize one word"), options.characters)
    print("| Job | Size | Seconds | Microseconds each | Peak MiB |\n|---|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job, usual in (jobs | {"prefill": options.tokens}).items():
            for size in (usual, 10 * usual):
                seconds, peak = pool.apply(measure, (options.model, options.threads, job, size))
                print(
                    f"| {job} | {size} | {seconds:.3f} | {1e6 * seconds / size:.2f} | {peak:.0f} |"
                )


if __name__ == "__main__":
    main()
