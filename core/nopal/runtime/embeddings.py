"""Pool the hidden states of many texts, which share steps."""

from functools import partial
from threading import Event

import numpy as np

from nopal.engine import Engine
from nopal.engine.lora import Lora
from nopal.graph.values import Floats

POOLINGS = ("mean", "cls", "last")


def embed(
    engine: Engine,
    lora: Lora | None,
    inputs: list[list[int]],
    pooling: str,
    normalize: bool,
    cancel: Event | None,
) -> Floats:
    hidden = engine.network.hidden
    vectors = np.empty((len(inputs), hidden.width), np.float32)
    sums: dict[int, Floats] = {}

    def receive(index: int, first: int, outputs: list[Floats]) -> None:
        # Rows are added one by one, in order, so a mean does not depend on where steps cut a text.
        rows, count = outputs[0], len(inputs[index])
        used = rows[: int(first == 0)] if pooling == "cls" else rows
        sums[index] = np.vstack([sums[index], used] if first else [used], dtype=np.float64).sum(0)
        if pooling == "last" or first + len(rows) == count:
            pooled = sums.pop(index) / (count if pooling == "mean" else 1)
            vectors[index] = pooled / ((np.linalg.norm(pooled) if normalize else 1) or 1)

    engine.scheduler.run(
        engine.evaluation(
            engine.sequence(lora, [hidden]),
            ids,
            1 if pooling == "last" else len(ids),
            partial(receive, index),
            cancel,
        )
        for index, ids in enumerate(inputs)
    )
    return vectors
