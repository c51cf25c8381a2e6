"""The gigabytes of weights that a second of decoding reads, for each way to read.

Each step follows a plain read of memory in the same way, so that both meet the same noise. The
figures are medians, and the share compares the best way of each.

    python benchmarks/readings.py model.gguf [STREAMS,NEAR,FAR ...] [-n TOKENS ...]
"""

import argparse
from collections import defaultdict
from statistics import median
from time import perf_counter

import nopal
from nopal.engine.memory import allocate
from nopal.engine.native import chosen_isa, kernel_sets, lib
from nopal.engine.reading import READINGS, Reading
from nopal.engine.threads import Workers

PLAIN_BYTES = 512 << 20

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("ways", nargs="*", type=lambda text: Reading(*map(int, text.split(","))))
parser.add_argument("-n", "--tokens", type=int, nargs="+", default=[1], help="in each step")
parser.add_argument("-r", "--rounds", type=int, default=9)
args = parser.parse_args()

engine = nopal.load(args.model, prefix_cache=0)._engine
reader, sequence, ways = engine.logits.reader, engine.sequence(), args.ways or READINGS
kernels, workers = kernel_sets()[chosen_isa()], Workers(engine.threads)
memory = allocate(PLAIN_BYTES, "a plain read")
lib.np_touch(memory, PLAIN_BYTES)

rates: dict[tuple[Reading, int | str], list[float]] = defaultdict(list)
for _ in range(args.rounds):
    for way in ways:
        with workers as pool:
            rates[way, "plain"].append(lib.np_read_rate(kernels, pool, memory, PLAIN_BYTES, way))
        reader.fix(way)
        for tokens in args.tokens:
            sequence.clear()
            start = perf_counter()
            engine.evaluate(sequence, list(range(300, 300 + tokens)), all_rows=True)
            rates[way, tokens].append(engine.decode_bytes(0) / (perf_counter() - start))

columns = ["plain", *args.tokens]
print(f"{'way':16}", *(f"{column:>5}" for column in columns))
for way in ways:
    print(f"{way!s:16}", *(f"{median(rates[way, column]) / 1e9:5.1f}" for column in columns))
best = [max(median(rates[way, column]) for way in ways) for column in columns]
print(f"{'share':16}", *(f"{rate / best[0]:5.0%}" for rate in best))
