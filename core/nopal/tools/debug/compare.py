"""Compare a model with transformers, stage by stage.

Both sides run in float32 on the same rounded weights, ours in the numpy interpreter. So a right
port agrees to about 1e-5 whatever the file's type, and a small fault stands out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nopal.checks import real, whole
from nopal.convert.plan import OUTPUT, adjacent_order
from nopal.errors import ModelError
from nopal.files import ModelFile
from nopal.graph import values
from nopal.graph.interpreter import interpret
from nopal.graph.values import Floats
from nopal.hooks.manager import hooks_for
from nopal.hooks.network import Network, build_network
from nopal.hooks.scopes import Stage
from nopal.tools.debug.distance import distance
from nopal.tools.debug.reference import Reference
from nopal.tools.debug.rounding import share_rounding
from nopal.tools.debug.stages import comparable

TOKENS = 64
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Comparison:
    errors: Mapping[Stage, float]  # in the order that the stages run
    unseen: Sequence[str]  # stages that transformers does not show for this architecture
    strangers: Sequence[str]  # the file's matrices that are not in the folder
    untested: Sequence[str]  # what only a longer sequence would show
    tokens: int
    tolerance: float

    @property
    def first(self) -> Stage | None:
        """The first stage that differs."""
        return next((stage for stage, e in self.errors.items() if e > self.tolerance), None)


def compare(
    file: ModelFile,
    folder: Path,
    *,
    arch: object = None,
    plugins: Sequence[object] = (),
    tokens: int | None = None,
    tolerance: float = TOLERANCE,
) -> Comparison:
    """Run both on the same random ids, which need no tokenizer."""
    network = build_network(file, hooks_for(file, arch, plugins))
    config = network.config
    count = min(TOKENS, config.context) if tokens is None else tokens
    whole("the number of tokens", count, 1, config.context)
    real("the tolerance", tolerance, 0)
    reference = Reference(folder, encoder=network.encoder)
    if (len(reference.layers), reference.hidden) != (config.layers, config.hidden):
        raise ModelError(
            f"these are different models: {file.path} has {config.layers} layers of width "
            f"{config.hidden}, and {folder} has {len(reference.layers)} of {reference.hidden}"
        )
    matrices = reference.matrices(untie=OUTPUT in file.tensors)
    strangers = share_rounding(file, matrices, config.head_size)
    vocab = min(config.vocab, reference.vocab)  # either side may be padded
    ids = np.random.default_rng(0).integers(vocab, size=count).tolist()
    stages = comparable(network)
    with np.errstate(all="ignore"):
        ours = dict(zip(stages, interpret(list(stages.values()), ids), strict=True))
    theirs = reference.run(ids)
    for side in () if network.encoder else (ours, theirs):
        side[None, "logits"] = side[None, "logits"][:, :vocab]
    shared = [
        stage for stage in ours if stage in theirs and theirs[stage].shape == ours[stage].shape
    ]
    for layer in range(config.layers):
        if {(layer, "q"), (layer, "k"), (layer, "q_rope"), (layer, "k_rope")}.issubset(shared):
            _match_order(layer, ours, theirs, config.for_layer(layer).head_size)
    errors = {stage: distance(ours[stage], theirs[stage]) for stage in shared}
    unseen = list(dict.fromkeys(stage[1] for stage in ours if stage not in errors))
    return Comparison(errors, unseen, strangers, _untested(network, count), count, tolerance)


def _untested(network: Network, tokens: int) -> list[str]:
    edges = {}
    for value in values.ordered([network.logits]):
        if isinstance(value, values.Attend) and value.window:
            edges[f"the sliding window of {value.window} tokens"] = value.window
        elif isinstance(value, values.Rotate) and value.rope.long_frequencies:
            after = value.rope.long_after
            edges[f"the switch to long RoPE factors after {after} tokens"] = after
    return [what for what, edge in edges.items() if tokens <= edge < network.config.context]


def _match_order(
    layer: int, ours: Mapping[Stage, Floats], theirs: dict[Stage, Floats], head_size: int
) -> None:
    """If conversion interleaved the rows of Q and K, do the same to the reference's results.

    Q decides, before RoPE. So a RoPE that pairs the wrong values, or a K that is in another order
    than Q, still differs.
    """
    q = theirs[layer, "q"]
    if head_size % 2 or q.shape[1] % head_size:
        return
    interleaved = q[:, adjacent_order(q.shape[1], head_size)]
    if distance(ours[layer, "q"], interleaved) < distance(ours[layer, "q"], q):
        for name in ("q", "k", "q_rope", "k_rope"):
            rows = theirs[layer, name]
            theirs[layer, name] = rows[:, adjacent_order(rows.shape[1], head_size)]
