"""Look for leaks, on Linux: python benchmarks/leaks.py MODEL

Prints, as JSON, what the process gained over many cycles of load, generate and close, and over
one long conversation. Each job runs a little first, so that imports and caches are not counted.
"""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import nopal

SELF = Path("/proc/self")


def holdings() -> dict[str, int]:
    gc.collect()
    time.sleep(0.2)  # a thread is listed for a moment after it has been joined
    status = dict(line.split(":", 1) for line in (SELF / "status").read_text().splitlines())
    return {
        "resident_kib": int(status["VmRSS"].split()[0]),
        "python_blocks": sys.getallocatedblocks(),
        "mappings": len((SELF / "maps").read_text().splitlines()),
        "threads": int(status["Threads"]),
        "files": len(list((SELF / "fd").iterdir())),
    }


def growth(job: Callable[[int], None], warm_up: int, size: int) -> dict[str, int]:
    job(warm_up)
    before = holdings()
    job(size)
    return {name: count - before[name] for name, count in holdings().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=10_000)
    options = parser.parse_args()

    def cycle(count: int) -> None:
        for seed in range(count):
            with nopal.load(options.model) as model:
                model.generate("Hello", max_tokens=8, seed=seed)

    def converse(tokens: int) -> None:
        messages = []
        with model.session() as session:
            while len(session.tokens) < tokens:
                messages.append({"role": "user", "content": "Tell me more about the sea. " * 8})
                reply = session.chat(messages, max_tokens=100, seed=0)
                messages.append({"role": "assistant", "content": reply.text})

    cycles = growth(cycle, 20, options.cycles)
    with nopal.load(options.model, context=options.tokens + 1000) as model:
        conversation = growth(converse, min(1000, options.tokens), options.tokens)
    print(json.dumps({"cycles": cycles, "conversation": conversation}, indent=2))


if __name__ == "__main__":
    main()
