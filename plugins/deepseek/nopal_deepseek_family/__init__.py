"""DeepSeek V2 and V3, and the GLM and Kimi models that are built as they are.

Attention is in `latent`. The first layers have a plain FFN, and the rest have experts.
"""

import math
from dataclasses import replace

from nopal.plugin import (
    Architecture,
    Config,
    Layer,
    ModelError,
    ModelFile,
    Rope,
    Scope,
    Value,
    hookimpl,
    ops,
)
from nopal_deepseek_family.aliases import ALIASES
from nopal_deepseek_family.chat import dialect
from nopal_deepseek_family.checkpoints import adapter_layout, convert
from nopal_deepseek_family.latent import attention, head_size

__all__ = ["adapter_layout", "attention", "convert", "dialect"]

PREFERENCE = "blk.{layer}.exp_probs_b"
SOFTMAX, SIGMOID = 1, 2  # GGUF's numbers for the ways of scoring experts


@hookimpl
def architecture() -> Architecture:
    summary = "DeepSeek V2, V3 and R1, GLM-4.7-Flash, Kimi K2"
    return Architecture("deepseek", summary, aliases=ALIASES)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "deepseek2"


@hookimpl
def load_config(file: ModelFile) -> Config:
    if file.get("{arch}.attention.temperature_scale", float, 0.0):
        raise ModelError("attention.temperature_scale is not supported with latent attention")
    size, factor = head_size(file, "key"), file.get("{arch}.rope.scaling.factor", float, 1.0)
    gain = 1 + _yarn_multiplier(file) * math.log(max(factor, 1))
    extra = max(file.get("{arch}.nextn_predict_layers", int, 0), 0)
    layers = file.get("{arch}.block_count", int) - extra
    scale = gain**2 / math.sqrt(max(size, 1))
    return Config.from_file(file, layers=layers, head_size=size, kv_heads=1, scale_scores=scale)


@hookimpl
def embed(model: Scope) -> None:
    """Leave the embedding to the default, and set aside the layers that guess further tokens."""
    model.ignore_layers(range(model.config.layers, model.file.get("{arch}.block_count", int)))


@hookimpl
def rope(layer: Layer) -> Rope:
    rope = Rope.from_file(layer.file, layer.config.head_size, "adjacent")
    return replace(rope, magnitude=1.0) if _yarn_multiplier(layer.file) else rope


@hookimpl
def feed_forward(x: Value, layer: Layer) -> Value | None:
    if not layer.routed:
        return None
    file, biased = layer.file, layer.any_has(PREFERENCE, "bias")
    # Early files of GLM-4.7-Flash lack the key. Only routers with a sigmoid have the bias.
    function = file.get("{arch}.expert_gating_func", int, 0) or (SIGMOID if biased else SOFTMAX)
    if function not in (SOFTMAX, SIGMOID):
        raise ModelError(f"expert_gating_func is {function}; supported are 1 and 2")
    scores = layer.linear(x, "router")
    ranks = scores = ops.softmax(scores) if function == SOFTMAX else ops.activate(scores, "sigmoid")
    if biased:  # it sways the choice, but not the weights
        ranks = ops.add(scores, layer.tensor(PREFERENCE, (scores.width,), "bias"))
    if (groups := file.get("{arch}.expert_group_count", int, 1)) > 1:
        best = ops.take(ranks, ops.top_k(ranks, 1 if function == SOFTMAX else 2, groups=groups))
        used = file.get("{arch}.expert_group_used_count", int)
        kept = ops.mask(ops.top_k(ops.total(best, heads=groups), used))
        ranks = ops.add(ranks, ops.activate(kept, "log"), head_size=ranks.width // groups)
    chosen = ops.top_k(ranks, file.get("{arch}.expert_used_count", int))
    weights = ops.take(scores, chosen)
    if file.get("{arch}.expert_weights_norm", bool, False):
        weights = ops.divide(weights, ops.add(ops.total(weights), 1e-20))
    if (factor := file.get("{arch}.expert_weights_scale", float, 1.0)) not in (0, 1):
        weights = ops.scale(weights, factor)
    routed = layer.experts(x, chosen, weights)
    return ops.add(routed, layer.shared_expert(x)) if layer.any_has("shared_down") else routed


def _yarn_multiplier(file: ModelFile) -> float:
    """With one, YaRN's gain goes to the whole score, and not to the rotated values alone."""
    yarn = file.get("{arch}.rope.scaling.type", str, "") == "yarn"
    return file.get("{arch}.rope.scaling.yarn_log_multiplier", float, 0.0) if yarn else 0.0
