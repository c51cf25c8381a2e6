"""What a model would need and do, worked out from its graph. No weight matrix is read."""

from dataclasses import dataclass
from math import prod

from nopal.checks import whole
from nopal.engine.layout import PAGE, CacheLayout
from nopal.engine.lowering import lower
from nopal.engine.placement import uses_of, wanted_bytes
from nopal.graph import values
from nopal.graph.config import MAX_CONTEXT
from nopal.hooks.network import Network


@dataclass(frozen=True)
class Needs:
    context: int
    kv_type: str
    weight_bytes: int
    kv_cache_bytes: int  # when the context is full
    kv_bytes_per_token: int
    total_bytes: int


@dataclass(frozen=True)
class Op:
    name: str
    op: str
    inputs: list[str]
    width: int
    details: str


@dataclass(frozen=True)
class LayerGraph:
    layer: int
    ops: list[Op]  # `x` is the layer's input
    stages: list[str]  # what the executor runs, after fusion


def memory_needed(network: Network, context: int | None, kv_type: str) -> Needs:
    tokens = network.config.context if context is None else context
    whole("context", tokens, 1, MAX_CONTEXT)
    graph = values.ordered([network.logits])
    vectors = {tensor for value in graph for tensor in value.vectors}
    weights = wanted_bytes(uses_of(graph)) + sum(4 * prod(v.shape) for v in vectors)
    layout = CacheLayout(graph, kv_type)
    cache = layout.bytes_for(tokens)
    return Needs(tokens, kv_type, weights, cache, sum(layout.page_bytes) // PAGE, weights + cache)


def layer_graph(network: Network, layer: int) -> LayerGraph:
    count = network.config.layers
    layer = whole("layer", layer, -count, count - 1) % count
    x = network.stages[(layer - 1, "block") if layer else (None, "embed")]
    earlier = set(values.ordered([x]))
    own = [v for v in values.ordered([network.stages[layer, "block"]]) if v not in earlier]
    names = {x: "x"} | {value: f"v{number}" for number, value in enumerate(own, 1)}
    ops = []
    for value in own:
        kind, details = value.describe()
        sources = [names.get(source, "earlier") for source in value.inputs]
        ops.append(Op(names[value], kind, sources, value.width, details))
    stages = [
        stage.describe()
        for stage in lower([network.logits])[0]
        if stage.outputs[0] in names and stage.outputs[0] is not x
    ]
    return LayerGraph(layer, ops, stages)
