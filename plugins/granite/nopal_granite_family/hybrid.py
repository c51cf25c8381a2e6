"""Granite with experts, with Mamba-2 layers, or with both."""

from nopal.plugin import Architecture, Layer, ModelError, ModelFile, Value, hookimpl, ops
from nopal_granite_family.hybrid_checkpoints import adapter_layout, convert

__all__ = ["adapter_layout", "convert"]

SSM = "blk.{layer}.ssm_"


@hookimpl
def architecture() -> Architecture:
    aliases = {
        f"granite4:{size}-h": f"ibm-granite/granite-4.0-h-{size}-GGUF:Q4_K_M"
        for size in ("350m", "1b", "micro", "tiny", "small")
    }
    summary = "Granite 3 with experts, and Granite 4"
    return Architecture("granite-hybrid", summary, extends="granite", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("granitemoe", "granitehybrid")


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    if not layer.config.kv_heads:
        return _mamba(x, layer)
    if layer.file.get("{arch}.rope.scaling.finetuned", bool, True):  # false means no RoPE at all
        return None
    return layer.linear(layer.attend(*layer.project_qkv(x)), "attn_output", x.width)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if not layer.routed:
        return None
    scores = layer.linear(x, "router")
    chosen = ops.top_k(scores, layer.file.get("{arch}.expert_used_count", int))
    routed = layer.experts(x, chosen, ops.softmax(ops.take(scores, chosen)))
    return ops.add(routed, layer.shared_expert(x)) if layer.any_has("shared_down") else routed


def _mamba(x: Value, layer: Layer) -> Value:
    state, groups, heads, inner = (
        layer.file.get("{arch}.ssm." + key, int)
        for key in ("state_size", "group_count", "time_step_rank", "inner_size")
    )
    if min(state, groups, heads, inner) < 1 or heads % groups or inner % heads:
        raise ModelError(f"ssm: {inner} values are not {heads} heads in {groups} groups")
    keys, size = groups * state, inner // heads
    z, both, step = layer.linears(x, SSM + "in", [inner, inner + 2 * keys, heads])
    conv = SSM + "conv1d"
    bias = layer.tensor(conv, part="bias") if layer.any_has(conv, "bias") else None
    both = ops.activate(ops.conv(both, layer.tensor(conv), bias), "silu")
    v, k, q = ops.split(both, [inner, keys, keys])
    step = ops.softplus(ops.add(step, layer.tensor(SSM + "dt", (heads,), "bias")))
    rate, skip = (ops.view(layer.tensor(SSM + name, part=""), [heads]) for name in "ad")
    written = ops.mul(v, step, head_size=size)
    mixed = ops.scan(q, k, written, ops.mul(step, rate), state, scale=1, grouped=True)
    mixed = ops.mul(ops.add(mixed, ops.mul(v, skip, head_size=size)), ops.activate(z, "silu"))
    gain = ops.view(layer.tensor(SSM + "norm"), [inner])
    mixed = ops.rms_norm(mixed, gain, layer.config.norm_eps, size=inner // groups)
    return layer.linear(mixed, SSM + "out", x.width)
