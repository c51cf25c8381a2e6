"""What a model would need and do, worked out from its graph. No weight matrix is read."""

from dataclasses import dataclass
from math import prod

from nopal.checks import whole
from nopal.engine.lowering import lower
from nopal.engine.native import lib
from nopal.engine.program import page_bytes
from nopal.engine.weights import packed_bytes
from nopal.graph import values
from nopal.graph.config import MAX_CONTEXT
from nopal.graph.values import Value
from nopal.hooks.network import Network


@dataclass(frozen=True)
class Memory:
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


def memory_needed(network: Network, context: int | None, kv_type: str) -> Memory:
    tokens = network.config.context if context is None else context
    whole("context", tokens, 1, MAX_CONTEXT)
    graph = values.ordered([network.logits])
    matrices = {v.weight for v in graph if isinstance(v, values.Linear | values.Embed)}
    vectors = {v.weight for v in graph if isinstance(v, values.RmsNorm)}
    vectors |= {v.bias for v in graph if isinstance(v, values.Linear) and v.bias is not None}
    weights = sum(map(packed_bytes, matrices)) + sum(4 * prod(v.shape) for v in vectors)
    page = page_bytes(graph, kv_type)
    cache = page * -(-tokens // lib.NP_PAGE)
    return Memory(tokens, kv_type, weights, cache, page // lib.NP_PAGE, weights + cache)


def layer_graph(network: Network, layer: int) -> LayerGraph:
    count = network.config.layers
    layer = whole("layer", layer, -count, count - 1) % count
    x = network.stages[(layer - 1, "block") if layer else (None, "embed")]
    earlier = set(values.ordered([x]))
    own = [v for v in values.ordered([network.stages[layer, "block"]]) if v not in earlier]
    names = {x: "x"} | {value: f"v{number}" for number, value in enumerate(own, 1)}
    ops = []
    for value in own:
        kind, details = _describe(value)
        sources = [names.get(source, "earlier") for source in value.inputs]
        ops.append(Op(names[value], kind, sources, value.width, details))
    stages = [
        stage.describe()
        for stage in lower([network.logits])
        if stage.outputs[0] in names and stage.outputs[0] is not x
    ]
    return LayerGraph(layer, ops, stages)


def _describe(value: Value) -> tuple[str, str]:
    """The op's name in `nopal.plugin.ops`, and its settings."""
    match value:
        case values.Linear(weight=weight, bias=bias):
            return "linear", f"{weight.name} {weight.type.name}" + (" + bias" if bias else "")
        case values.RmsNorm(weight=weight, eps=eps):
            return "rms_norm", f"{weight.name}, eps {eps:g}"
        case values.Rotate(rope=rope, head_size=size):
            long = f", long factors after {rope.long_after}" if rope.long_frequencies else ""
            turned = f"{2 * len(rope.frequencies)} of {size} rotated"
            return "rope", f"{rope.pairing}, {turned}, magnitude {rope.magnitude:g}{long}"
        case values.Attend():
            heads = f"{value.width // value.head_size} heads, {value.kv_heads} KV heads"
            settings = {"scale": value.scale, "window": value.window, "softcap": value.softcap}
            return "attend", ", ".join([heads, *(f"{k} {v:g}" for k, v in settings.items() if v)])
        case values.Activate(function=function):
            return "activate", function
        case values.Scale(factor=factor):
            return "scale", f"{factor:g}"
        case values.Custom():
            return "custom", f"{'C' if value.address else 'numpy'}, from {value.origin}"
    return type(value).__name__.lower(), ""
