"""Qwen4: Qwen3.5's layers between several residual streams, with n-grams and sparse attention."""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from nopal.plugin import (
    Architecture,
    Config,
    Layer,
    ModelError,
    ModelFile,
    Scope,
    Value,
    hookimpl,
    ops,
)
from nopal_qwen_family import hybrid
from nopal_qwen_family.fourth_checkpoints import convert

__all__ = ["convert"]

BLOCK = "blk.{layer}."


@hookimpl
def architecture() -> Architecture:
    aliases = {"qwen3.8-flash-next": "unsloth/Qwen3.8-Flash-Next-GGUF:UD-Q4_K_XL"}
    summary = "Qwen4's preview, Qwen3.8-Flash-Next, text only"
    return Architecture("qwen4", summary, extends="qwen", aliases=aliases)


@hookimpl
def claims(file: ModelFile) -> bool:
    return file.architecture == "qwen4exp"


@hookimpl(wrapper=True)
def load_config(file: ModelFile) -> Generator[None, Config, Config]:
    return replace((yield), streams=file.get("{arch}.hyper_connection.count", int))


@hookimpl
def block(x: Value, layer: Layer) -> Value:
    if layer.index in _integers(layer.file, "ple.layers", optional=True):
        x = ops.add(x, _ngrams(x, layer))
    for name, branch in (("hc_attn_", layer.attention), ("hc_ffn_", layer.feed_forward)):
        mixed, shares = _mix(x, layer, BLOCK + name, injects=True)
        added = ops.repeat(branch(mixed), layer.config.streams)
        x = ops.add(x, ops.mul(added, shares, head_size=layer.config.hidden))
    return x


@hookimpl
def logits(x: Value, model: Scope) -> Value:
    (mixed,) = _mix(x, model, "output_hc_", injects=False)
    return model.linear(mixed, "output" if model.has("output") else "embedding", model.config.vocab)


@hookimpl
def attention(x: Value, layer: Layer) -> Value:
    if hybrid.recurs(layer):
        return hybrid.delta_net(x, layer, gate="sigmoid")
    return hybrid.gated_attention(x, layer, _blocks(x, layer))


def _mix(x: Value, scope: Scope, name: str, *, injects: bool) -> list[Value]:
    """A gated mean of the streams; then, if a branch is to follow, each stream's share of that."""
    count, rank = scope.config.streams, scope.file.get("{arch}.hyper_connection.low_rank", int)
    x = _norm(x, scope, name + "norm")
    if scope.has(name + "down_inject"):
        products = list(scope.linears(x, name + "down_inject", [rank, count]))
    else:
        products = [scope.linear(x, name + "down", rank)]
        products += [scope.linear(x, name + "inject", count)] if injects else []
    inner, *shares = (ops.scale(product, 1 / count) for product in products)
    gate = ops.activate(scope.linear(ops.activate(inner, "silu"), name + "up", x.width), "sigmoid")
    mixed = ops.weighted_sum(ops.mul(gate, x), ops.constant([1 / count] * count))
    return [mixed, *(ops.scale(ops.activate(s, "sigmoid"), 2) for s in shares if injects)]


def _blocks(x: Value, layer: Layer) -> Value | None:
    """The blocks of earlier tokens that each query may see."""
    ratios = _integers(layer.file, "attention.compress_ratios", optional=True)
    if layer.index >= len(ratios) or not (block := ratios[layer.index]):
        return None
    heads, size, tokens = (
        layer.file.get("{arch}.attention.indexer." + key, int)
        for key in ("head_count", "key_length", "top_k")
    )
    if not 0 < block <= min(tokens, 64):
        raise ModelError(f"compress_ratios has a block of {block} tokens, and top_k is {tokens}")
    q = layer.linear(x, BLOCK + "indexer.q_proj", heads * size)
    q = ops.rope(layer.norm(q, BLOCK + "indexer.q_norm", size), layer.rope, size)
    k = ops.conv(layer.linear(x, BLOCK + "indexer.k_proj", size), [1 / block] * block)
    # A block's mean is ready at its last token, and turns as its first.
    k = ops.rope(layer.norm(k, BLOCK + "indexer.k_norm"), layer.rope, size, shift=1 - block)
    return ops.choose_blocks(q, k, block, tokens // block)


def _ngrams(x: Value, layer: Layer) -> Value:
    """What the last few ids add to each stream, gated by how well they agree with it."""
    file, c = layer.file, layer.config
    longest, each = (
        file.get("{arch}.ple." + key, int) for key in ("ngram_size", "heads_per_ngram")
    )
    sizes, multipliers = (
        _integers(file, "ple." + key) for key in ("head_vocab_sizes", "layer_multipliers")
    )
    if len(_integers(file, "ple.layers")) > 1:
        raise ModelError("ple.layers lists several layers, but a file has one table of n-grams")
    if each < 1 or len(sizes) != (longest - 1) * each or len(multipliers) != longest:
        raise ModelError(
            f"ple has {len(sizes)} heads and {len(multipliers)} multipliers, which are not those "
            f"of n-grams of up to {longest} ids with {each} heads each"
        )
    found = ops.embed_ngrams(
        layer.tensor("per_layer_token_embd"),
        multipliers=multipliers,
        orders=[2 + head // each for head in range(len(sizes))],
        offsets=_integers(file, "ple.head_offsets"),
        sizes=sizes,
        boundary=file.get("{arch}.ple.eos_token_id", int),
    )
    key = _norm(layer.linear(found, BLOCK + "ple_key", x.width), layer, BLOCK + "ple_norm_key")
    agreement = ops.mul(key, _norm(x, layer, BLOCK + "ple_norm_query"))
    score = ops.scale(ops.total(agreement, heads=c.streams), c.hidden**-0.5)
    root = ops.activate(ops.clamp(ops.activate(score, "abs"), 1e-6), "sqrt")
    gate = ops.activate(ops.mul(root, ops.activate(score, "sign")), "sigmoid")
    value = ops.repeat(layer.linear(found, BLOCK + "ple_value", c.hidden), c.streams)
    gated = ops.mul(value, gate, head_size=c.hidden)
    taps = layer.tensor(BLOCK + "ple_conv1d")
    smoothed = ops.conv(_norm(gated, layer, BLOCK + "ple_norm_conv"), taps, dilation=longest)
    return ops.add(gated, ops.activate(smoothed, "silu"))


def _norm(x: Value, scope: Scope, role: str) -> Value:
    """Of each stream alone, with its own weights."""
    c = scope.config
    return ops.rms_norm(x, scope.tensor(role, (x.width,)), c.norm_eps, size=c.hidden)


def _integers(file: ModelFile, key: str, *, optional: bool = False) -> list[int]:
    if optional and f"{file.architecture}.{key}" not in file.metadata:
        return []
    found = file.get("{arch}." + key, np.ndarray)
    if found.dtype.kind not in "iu":
        raise ModelError(f"{key} should be an array of integers, not of {found.dtype}")
    return list(found.tolist())
