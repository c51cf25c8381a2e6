"""Converting Hugging Face checkpoints of the Llama family."""

import numpy as np

from nopal.plugin import Rope, hookimpl
from nopal.plugin.convert import Checkpoint, Conversion


@hookimpl
def convert(checkpoint: Checkpoint) -> Conversion | None:
    if checkpoint.model_type != "llama":
        return None
    checkpoint.require("hidden_act", "silu", "swish")
    vectors = {}
    if checkpoint.get("rope.type", str) == "llama3":
        vectors["rope_freqs.weight"] = _divisors(checkpoint)
    return Conversion("llama", pairing="adjacent", vectors=vectors, rope_types=["llama3"])


def _divisors(checkpoint: Checkpoint) -> list[float]:
    """Llama 3.1 slows the pairs that turned few times in training, and keeps those that spun."""
    base = checkpoint.get("rope.theta", float, 10000.0)
    frequencies = np.array(Rope.from_base(base, checkpoint.rope_width, "adjacent").frequencies)
    trained = checkpoint.get("rope.original_max_position_embeddings", int)
    few, many = (checkpoint.get(f"rope.{end}_freq_factor", float) for end in ("low", "high"))
    kept = np.interp(frequencies * trained / (2 * np.pi), [few, many], [0, 1])
    return list(1 / (kept + (1 - kept) / checkpoint.get("rope.factor", float)))
