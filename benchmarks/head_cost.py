"""What a guess by a draft head costs, as a share of a step, and the gain that would follow.

shaped_qwen.py head head.gguf && head_cost.py head.gguf
"""

import sys
from statistics import median
from time import perf_counter
from unittest.mock import patch

import nopal
from nopal.runtime.guessers import Head

guesses, plain_logits = [], Head.logits


def timed(*arguments: object) -> object:
    start = perf_counter()
    logits = plain_logits(*arguments)
    if logits is not None:
        guesses.append(perf_counter() - start)
    return logits


def step_seconds(model: nopal.Model) -> float:
    stats = model.generate(list(range(300, 400)), max_tokens=24, seed=0).stats
    return stats.decode_seconds / stats.decode_steps


models = [nopal.load(sys.argv[1], draft=None)]
models += [nopal.load(sys.argv[1], draft_tokens=count) for count in (1, 2, 3)]
with patch.object(Head, "logits", timed):
    rounds = [[step_seconds(model) for model in models] for _ in range(6)][1:]
plain, *drafting = map(median, zip(*rounds, strict=True))
print(f"a guess: {median(guesses) / plain:.3f} of a step of {plain * 1000:.1f} ms")
for count, seconds in enumerate(drafting, 1):
    gains = {p: sum(p**n for n in range(count + 1)) * plain / seconds for p in (0.6, 0.8)}
    said = ", ".join(f"{gain:.2f}x at {p:.0%}" for p, gain in gains.items())
    print(f"{count} guesses and their step: {seconds / plain:.2f} steps, so an estimated {said}")
