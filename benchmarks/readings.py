"""The gigabytes of weights that a second of decoding reads, for each way to read.

python benchmarks/readings.py model.gguf [-n TOKENS] [STREAMS,NEAR,FAR ...]
"""

import argparse
from statistics import median
from time import perf_counter

import nopal
from nopal.engine.reading import READINGS, Reading

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("ways", nargs="*", type=lambda text: Reading(*map(int, text.split(","))))
parser.add_argument("-n", "--tokens", type=int, nargs="+", default=[1], help="in each step")
parser.add_argument("-r", "--rounds", type=int, default=9)
args = parser.parse_args()

engine = nopal.load(args.model, prefix_cache=0)._engine
reader, sequence, ways = engine.logits.reader, engine.sequence(), args.ways or READINGS
seconds = {(way, tokens): [] for way in ways for tokens in args.tokens}
for _ in range(args.rounds):
    for way, tokens in seconds:
        reader.fix(way)
        start = perf_counter()
        engine.evaluate(sequence, list(range(300, 300 + tokens)), all_rows=True)
        seconds[way, tokens].append(perf_counter() - start)
    sequence.clear()
for way in ways:
    rates = (engine.decode_bytes(0) / median(seconds[way, n]) / 1e9 for n in args.tokens)
    print(f"{way!s:16}", *(f"{rate:5.1f}" for rate in rates))
