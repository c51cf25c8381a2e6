"""Time nopal and llama.cpp on the same GGUF, in turns, each in a fresh process.

The peer is llama-cpp-python from PyPI, which compiles llama.cpp for this CPU. It runs with
flash attention on and off, and its better figure counts. Ratios are of medians over the rounds.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ENGINES = ("nopal", "peer-flash", "peer-plain")
Step = Callable[[list[int]], object]


def open_engine(engine: str, args: argparse.Namespace) -> tuple[Step, Callable[[], None]]:
    """Return a function that evaluates tokens, and one that empties the cache."""
    context = args.prompt + args.decode
    if engine == "nopal":
        import nopal

        session = nopal.load(args.model, threads=args.threads, context=context).session()
        return session.eval, session.reset
    import llama_cpp

    features = llama_cpp.llama_print_system_info()
    if b"AVX2 = 1" not in features and b"NEON = 1" not in features:
        sys.exit("this llama.cpp was built without SIMD, so it is no peer")
    peer = llama_cpp.Llama(
        args.model,
        n_ctx=context,
        n_threads=args.threads,
        n_threads_batch=args.threads,
        flash_attn=engine == "peer-flash",
        verbose=False,
    )
    return peer.eval, peer.reset


def peak_memory_mb() -> float:
    with Path("/proc/self/status").open() as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def measure(engine: str, args: argparse.Namespace) -> dict[str, float]:
    ids = random.Random(0).choices(range(300, 30000), k=args.prompt + args.decode)
    start = time.perf_counter()
    step, reset = open_engine(engine, args)
    step(ids[:8])
    ready = time.perf_counter()
    step(ids[8:72])  # Nopal's first step leaves the weights in the file, and its second keeps them
    reset()
    begun = time.perf_counter()
    step(ids[: args.prompt])
    prefilled = time.perf_counter()
    for token in ids[args.prompt :]:
        step([token])
    return {
        "prefill": args.prompt / (prefilled - begun),
        "decode": args.decode / (time.perf_counter() - prefilled),
        "start": ready - start,
        "memory": peak_memory_mb(),
    }


def compare(args: argparse.Namespace) -> bool:
    runs: dict[str, list[dict[str, float]]] = {engine: [] for engine in ENGINES}
    for _ in range(args.rounds):
        for engine in ENGINES:
            command = [sys.executable, __file__, *sys.argv[1:], "--engine", engine]
            runs[engine].append(json.loads(subprocess.check_output(command)))
    ratios = {}
    units = {"prefill": "tok/s", "decode": "tok/s", "start": "s", "memory": "MB"}
    for name, unit in units.items():
        ours, *peers = (statistics.median(run[name] for run in runs[e]) for e in ENGINES)
        peer = max(peers) if unit == "tok/s" else min(peers)
        ratios[name] = ours / peer
        print(f"{name:8} nopal {ours:8.2f}  llama.cpp {peer:8.2f} {unit}")
    print(Path(args.model).name, *(f"{name} {r:.2f}x" for name, r in ratios.items()))
    return ratios["prefill"] >= args.min_prefill and ratios["decode"] >= args.min_decode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-p", "--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("-n", "--decode", type=int, default=32, help="tokens to decode after them")
    parser.add_argument("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--min-prefill", type=float, default=0, help="fail below this ratio")
    parser.add_argument("--min-decode", type=float, default=0, help="fail below this ratio")
    parser.add_argument("--engine", choices=ENGINES, help="measure this one alone, as JSON")
    args = parser.parse_args()
    if args.engine:
        print(json.dumps(measure(args.engine, args)))
    else:
        sys.exit(0 if compare(args) else 1)
