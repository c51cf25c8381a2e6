"""LFM2: most layers mix tokens with a short gated convolution, and the rest with attention."""

from collections.abc import Generator

from nopal.plugin import Architecture, Layer, ModelFile, Value, hookimpl, ops
from nopal_lfm2_family.chat import chat_template, dialect
from nopal_lfm2_family.checkpoints import adapter_layout, convert

__all__ = ["adapter_layout", "chat_template", "convert", "dialect"]

QKV = tuple[Value, Value, Value]


@hookimpl
def architecture() -> Architecture:
    sizes = {"350m": "350M", "700m": "700M", "1.2b": "1.2B", "2.6b": "2.6B", "8b": "8B-A1B"}
    aliases = {f"lfm2:{tag}": f"LiquidAI/LFM2-{size}-GGUF:Q4_K_M" for tag, size in sizes.items()}
    aliases["lfm2"] = aliases["lfm2:1.2b"]
    aliases |= dict.fromkeys(("lfm2.5", "lfm2.5:1.2b"), "LiquidAI/LFM2.5-1.2B-Instruct-GGUF:Q4_K_M")
    return Architecture("lfm2", "LFM2 and LFM2.5, with or without experts", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture in ("lfm2", "lfm2moe")


@hookimpl
def tensor_names() -> dict[str, str]:
    return {
        "q_norm": "blk.{layer}.attn_q_norm",
        "k_norm": "blk.{layer}.attn_k_norm",
        "conv_in": "blk.{layer}.shortconv.in_proj",
        "conv": "blk.{layer}.shortconv.conv",
        "conv_out": "blk.{layer}.shortconv.out_proj",
        "preference": "blk.{layer}.exp_probs_b",
        "output_norm": "token_embd_norm",
    }


@hookimpl(wrapper=True)
def project_qkv(layer: Layer) -> Generator[None, QKV, QKV]:
    q, k, v = yield
    size = layer.config.head_size
    return layer.norm(q, "q_norm", size), layer.norm(k, "k_norm", size), v


@hookimpl
def attention(x: Value, layer: Layer) -> Value | None:
    if layer.config.kv_heads:
        return None
    before, after, inner = layer.linears(x, "conv_in", [x.width] * 3)
    mixed = ops.conv(ops.mul(before, inner), layer.tensor("conv"))
    if layer.has("conv", "bias"):
        mixed = ops.add(mixed, layer.tensor("conv", (x.width,), "bias"))
    return layer.linear(ops.mul(after, mixed), "conv_out", x.width)


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if not layer.routed:
        return None
    file = layer.file
    ranks = scores = ops.activate(layer.linear(x, "router"), "sigmoid")
    if layer.has("preference", "bias"):  # it sways the choice, but not the weights
        ranks = ops.add(scores, layer.tensor("preference", (scores.width,), "bias"))
    chosen = ops.top_k(ranks, file.get("{arch}.expert_used_count", int))
    weights = ops.take(scores, chosen)
    if file.get("{arch}.expert_weights_norm", bool, True):
        weights = ops.divide(weights, ops.add(ops.total(weights), 1e-6))
    if (factor := file.get("{arch}.expert_weights_scale", float, 1.0)) not in (0, 1):
        weights = ops.scale(weights, factor)
    return layer.experts(x, chosen, weights)
