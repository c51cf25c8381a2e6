"""The values of a graph that have a counterpart in transformers, in the order that they run."""

from nopal.graph import values
from nopal.graph.values import Value
from nopal.hooks.network import Network
from nopal.hooks.scopes import Stage

_QKV = "the hooks project_qkv, fused_weights and tensor_names"
_ROPE = "the hook rope: its pairing, base, width and scaling"
# For each stage in order, what to look at when it is the first to differ.
SUSPECTS = {
    "embed": "the hook embed, and any scale that it needs",
    "attention_input": "the norm before attention, in the hook block",
    "q": _QKV,
    "k": _QKV,
    "v": _QKV,
    "q_rope": _ROPE,
    "k_rope": _ROPE,
    "attend": "the scale, window and softcap of ops.attend, in the hook attention",
    "attention": "the output projection, or the recurrence, in the hook attention",
    "feed_forward_input": "the first residual and the norms after attention, in the hook block",
    "feed_forward": "the hook feed_forward: its activation, its gate and up, and any routing",
    "block": "the last residual and any norm after the FFN, in the hook block",
    "output_norm": "the last norm, in the hook logits",
    "logits": "the output head and any scale or softcap, in the hook logits",
}


def comparable(network: Network) -> dict[Stage, Value]:
    stages: dict[Stage, Value] = {(None, "embed"): network.stages[None, "embed"]}
    start = stages[None, "embed"]
    for layer in range(network.config.layers):
        end = network.stages[layer, "block"]
        inner = _inside_attention(start, end)
        for name in SUSPECTS:
            if (value := inner.get(name) or network.stages.get((layer, name))) is not None:
                stages[layer, name] = value
        start = end
    if not network.encoder:
        stages[None, "output_norm"] = network.hidden
    return stages | {(None, "logits"): network.logits}


def _inside_attention(start: Value, end: Value) -> dict[str, Value]:
    """Read from the graph, so that it does not matter which hook made each step."""
    attend = _nearest(values.Attend, end, start)
    if attend is None:
        return {}
    found: dict[str, Value] = {"attend": attend}
    if len(attend.inputs) == 3:  # or else it reads an earlier layer's keys and values
        found["v"] = attend.inputs[2]
    for name, value in zip("qk", attend.inputs, strict=False):
        rotated = _nearest(values.Rotate, value, start)
        found[name] = rotated.inputs[0] if rotated else value
        found[f"{name}_rope"] = rotated or value
    return found


def _nearest(kind: type[Value], value: Value, boundary: Value) -> Value | None:
    queue, seen = [value], {boundary}
    for current in queue:
        if current not in seen:
            if isinstance(current, kind):
                return current
            seen.add(current)
            queue += current.inputs
    return None
