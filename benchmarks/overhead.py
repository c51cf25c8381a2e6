"""The share of decode time that is spent outside C, in a stream and in `session.eval`.

python benchmarks/overhead.py smollm2
"""

import argparse
from collections.abc import Callable
from statistics import median
from time import perf_counter
from unittest.mock import patch

import nopal
from nopal.engine.threads import Workers

QUESTION = [{"role": "user", "content": "Write a long story about a lighthouse."}]


def outside(work: Callable[[], object]) -> float:
    """C runs while the engine holds the workers."""
    marks, enter, leave = [], Workers.__enter__, Workers.__exit__
    with (
        patch.object(Workers, "__enter__", lambda w: (enter(w), marks.append(-perf_counter()))[0]),
        patch.object(Workers, "__exit__", lambda w, *_: marks.append(perf_counter()) or leave(w)),
    ):
        start = perf_counter()
        work()
        seconds = perf_counter() - start
    return 1 - sum(marks) / seconds


def streaming(model: nopal.Model, seed: int) -> float:
    model.chat(QUESTION, max_tokens=1)  # so that the prompt is in the cache
    stream = model.chat(QUESTION, max_tokens=200, seed=seed, stream=True)
    return outside(lambda: list(stream))


def evaluating(model: nopal.Model, seed: int) -> float:
    with model.session() as session:
        session.eval(model.chat_tokens(QUESTION))
        return outside(lambda: [session.eval([seed + token]).size for token in range(200)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    with nopal.load(parser.parse_args().model, draft=None) as loaded:
        for job in (streaming, evaluating):
            print(f"{job.__name__}: {median(job(loaded, seed) for seed in range(5)):.1%}")
