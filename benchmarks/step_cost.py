"""What a step of several tokens costs, as a multiple of one token's. All logits are computed.

This curve bounds what batching and speculation can gain.
"""

import argparse
import random
import statistics
import sys
import time

import nopal

SIZES = (1, 2, 3, 4, 6, 8, 16, 32)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("-r", "--rounds", type=int, default=7)
parser.add_argument("--max", nargs="*", default=[], metavar="TOKENS:COST", help="fail above these")
args = parser.parse_args()

model, rng = nopal.load(args.model), random.Random(0)
costs: dict[int, list[float]] = {size: [] for size in SIZES}
ones = []
for _ in range(args.rounds):
    session, seconds = model.session(), {}
    session.eval(rng.choices(range(300, 30000), k=32))
    for size in (1, *SIZES):
        ids, start = rng.choices(range(300, 30000), k=size), time.perf_counter()
        session.eval(ids, all_logits=True)
        seconds[size] = time.perf_counter() - start
    ones.append(seconds[1])
    for size in SIZES:
        costs[size].append(seconds[size] / seconds[1])
cost = {size: statistics.median(ratios) for size, ratios in costs.items()}
print(
    f"one token {1000 * statistics.median(ones):.1f} ms;",
    *(f"{n}: {c:.2f}x" for n, c in cost.items()),
)
sys.exit(any(cost[int(n)] > float(most) for n, most in (limit.split(":") for limit in args.max)))
