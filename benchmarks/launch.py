"""Seconds from starting Python to the first token of a text prompt, beside llama-cpp-python.

python benchmarks/launch.py model.gguf
"""

import argparse
import subprocess
import sys
from statistics import median
from time import perf_counter

PROGRAMS = {
    "nopal": "import nopal; m = nopal.load(path, context=512); m.generate(prompt, max_tokens=1)",
    "llama.cpp": "import llama_cpp; m = llama_cpp.Llama(path, n_ctx=512, n_threads=cores, "
    "verbose=False); m(prompt, max_tokens=1)",
}
BEFORE = "import os, sys; path, prompt = sys.argv[1:]; cores = len(os.sched_getaffinity(0))"
AFTER = "print(flush=True)"


def launch(program: str, path: str) -> float:
    source = f"{BEFORE}; {program}; {AFTER}"
    start = perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", source, path, "What is the capital of France?"],
        stdout=subprocess.PIPE,
    ) as process:
        if not process.stdout.readline():
            raise SystemExit("the program failed")
        return perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-r", "--rounds", type=int, default=5)
    args = parser.parse_args()
    rounds = [[launch(p, args.model) for p in PROGRAMS.values()] for _ in range(args.rounds)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(f"nopal {ours:.2f} s, llama.cpp {theirs:.2f} s: {ours / theirs:.2f}x")
