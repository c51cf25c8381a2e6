"""The two ways in which a layer of Qwen3-Next, Qwen3.5 or Qwen4 mixes tokens."""

from typing import Literal

import numpy as np

from nopal.plugin import Layer, ModelError, Value, ops

BLOCK = "blk.{layer}."
L2_EPS = 1e-6


def recurs(layer: Layer) -> bool:
    if layer.index >= layer.config.layers:  # the draft head
        return False
    listed = layer.file.get("{arch}.attention.recurrent_layers", np.ndarray, None)
    if listed is None:
        interval = layer.file.get("{arch}.full_attention_interval", int, 4)
        return (layer.index + 1) % max(interval, 1) != 0
    if len(listed) < layer.config.layers:
        raise ModelError(f"recurrent_layers lists {len(listed)} of {layer.config.layers} layers")
    return bool(listed[layer.index])


def gated_attention(x: Value, layer: Layer, blocks: Value | None = None) -> Value:
    c, size = layer.config, layer.config.head_size
    rows = {"q": 2 * c.heads * size, "k": c.kv_heads * size, "v": c.kv_heads * size}
    both, k, v = _project(x, layer, "attn_qkv", {f"attn_{role}": n for role, n in rows.items()})
    q, gate = ops.split(both, [size, size], heads=c.heads)
    q, k = layer.norm(q, "q_norm", size), layer.norm(k, "k_norm", size)
    mixed = layer.attend(layer.rotate(q), layer.rotate(k), v, blocks=blocks)
    return layer.linear(ops.mul(mixed, ops.activate(gate, "sigmoid")), "attn_output", c.hidden)


def delta_net(x: Value, layer: Layer, gate: Literal["silu", "sigmoid"] = "silu") -> Value:
    size, key_heads, heads, values = (
        layer.file.get("{arch}.ssm." + key, int)
        for key in ("state_size", "group_count", "time_step_rank", "inner_size")
    )
    if min(size, key_heads, heads, values) < 1 or heads % key_heads or values % heads:
        raise ModelError(f"ssm: {values} values are not {heads} heads on {key_heads} key heads")
    keys, grouped = key_heads * size, layer.file.architecture == "qwen3next"
    if layer.has(BLOCK + "ssm_in"):  # early files of Qwen3-Next keep each key head's rows together
        each = [size, size, values // key_heads, values // key_heads]
        *parts, z = ops.split(layer.linear(x, BLOCK + "ssm_in"), each, heads=key_heads)
        qkv = ops.concat(parts)
    else:
        rows = {"attn_qkv": 2 * keys + values, "attn_gate": values}
        qkv, z = _project(x, layer, "attn_qkv_gate", rows)
    if grouped:
        both = layer.linear(x, BLOCK + "ssm_ba", 2 * heads)
        beta, alpha = ops.split(both, [heads // key_heads] * 2, heads=key_heads)
    else:
        beta, alpha = _project(x, layer, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    qkv = ops.activate(ops.conv(qkv, layer.tensor(BLOCK + "ssm_conv1d")), "silu")
    qk, v = ops.split(qkv, [2 * keys, values])
    unit = ops.scale(ops.rms_norm(qk, None, L2_EPS / size, size=size), size**-0.5)
    q, k = ops.split(unit, [keys, keys])
    step = ops.softplus(ops.add(alpha, layer.tensor(BLOCK + "ssm_dt", (heads,), "bias")))
    decay = ops.mul(step, layer.tensor(BLOCK + "ssm_a", (heads,), ""))  # the file has -exp(A_log)
    mixed = ops.scan(q, k, v, decay, size, beta=ops.activate(beta, "sigmoid"), grouped=grouped)
    mixed = ops.mul(layer.norm(mixed, BLOCK + "ssm_norm", values // heads), ops.activate(z, gate))
    return layer.linear(mixed, BLOCK + "ssm_out", x.width)


def _project(x: Value, layer: Layer, fused: str, parts: dict[str, int]) -> tuple[Value, ...]:
    """Newer files join the matrices that read one input, and older ones keep them apart."""
    if layer.has(BLOCK + fused) or not any(layer.has(BLOCK + name) for name in parts):
        return layer.linears(x, BLOCK + fused, list(parts.values()))
    return tuple(layer.linear(x, BLOCK + name, rows) for name, rows in parts.items())
