"""The share of decode time that is spent outside the model: sampling, detokenizing, streaming.

python benchmarks/overhead.py smollm2
"""

import argparse
from statistics import median
from time import perf_counter
from unittest.mock import patch

import nopal
from nopal.engine.step import Step


def share(model: nopal.Model, seed: int) -> float:
    inside, evaluate = [], Step.run_slice

    def timed(*arguments, **options):
        start = perf_counter()
        finished = evaluate(*arguments, **options)
        inside.append(perf_counter() - start)
        return finished

    question = [{"role": "user", "content": "Write a long story about a lighthouse."}]
    with patch.object(Step, "run_slice", timed):
        stream = model.chat(question, max_tokens=200, seed=seed, stream=True)
        next(stream)
        inside.clear()
        start = perf_counter()
        for _ in stream:
            pass
        return 1 - sum(inside) / (perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    with nopal.load(parser.parse_args().model, draft=None) as loaded:
        print(f"{median(share(loaded, seed) for seed in range(7)):.1%} of decode time")
