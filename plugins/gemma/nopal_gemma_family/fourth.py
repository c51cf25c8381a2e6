"""What Gemma 4 adds: shared caches, an embedding for each layer, and experts beside the FFN."""

from nopal.plugin import Layer, ModelError, Value, ops

BLOCK = "blk.{layer}."
NAMES = ("gemma4", "gemma4-assistant")


def attention(x: Value, layer: Layer) -> Value:
    c, size = layer.config, layer.config.head_size
    cache = ("gemma cache", bool(c.window))  # the last one that a layer of this kind wrote
    assists = layer.file.architecture == "gemma4-assistant"  # from one place past the cache
    if assists or layer.index >= c.layers - layer.file.get(
        "{arch}.attention.shared_kv_layers", int, 0
    ):
        if cache not in layer.shared:
            raise ModelError(f"shared_kv_layers leaves layer {layer.index} no cache to read")
        for role in ("k", "v", "k_norm"):  # some files keep them
            layer.ignore(role)
        q = layer.norm(layer.linear(x, "q", c.heads * size), "q_norm", size)
        mixed = ops.reattend(ops.rope(q, layer.rope, size, shift=int(assists)), layer.shared[cache])
        return layer.linear(mixed, "attn_output", c.hidden)
    if layer.has("k") and not layer.has("v"):  # one projection makes both
        q, v = layer.linear(x, "q", c.heads * size), layer.linear(x, "k", c.kv_heads * size)
        q, k = layer.norm(q, "q_norm", size), layer.norm(v, "k_norm", size)
    else:
        q, k, v = layer.project_qkv(x)
    v = ops.rms_norm(v, None, c.norm_eps, size=size)
    layer.shared[cache] = layer.attend(layer.rotate(q), layer.rotate(k), v)
    return layer.linear(layer.shared[cache], "attn_output", c.hidden)


def experts(x: Value, layer: Layer) -> Value:
    gain = layer.tensor("router", (x.width,), "scale")
    routed = ops.scale(ops.rms_norm(x, gain, layer.config.norm_eps), x.width**-0.5)
    scores = layer.linear(routed, "router")
    chosen = ops.top_k(scores, layer.file.get("{arch}.expert_used_count", int))
    scales = ops.constant(layer.tensor("down_experts", (scores.width,), "scale"))
    weights = ops.mul(ops.softmax(ops.take(scores, chosen)), ops.take(scales, chosen))
    fed = layer.experts(layer.norm(x, BLOCK + "pre_ffw_norm_2"), chosen, weights)
    return layer.norm(fed, BLOCK + "post_ffw_norm_2")


def share_layer_inputs(embedded: Value, layer: Layer) -> None:
    """Make every layer's own input, from a second table and from the first embedding."""
    c, size = layer.config, layer.file.get("{arch}.embedding_length_per_layer_input", int)
    own = ops.embed(layer.tensor("per_layer_token_embd", (c.vocab, c.layers * size)))
    projected = ops.scale(layer.linear(embedded, "per_layer_model_proj", own.width), c.hidden**-0.5)
    both = ops.add(ops.scale(own, size**0.5), layer.norm(projected, "per_layer_proj_norm", size))
    for index, part in enumerate(ops.split(ops.scale(both, 0.5**0.5), [size] * c.layers)):
        layer.shared["gemma input", index] = part


def layer_input(x: Value, layer: Layer) -> Value:
    own = layer.shared["gemma input", layer.index]
    gated = layer.gated(layer.linear(x, BLOCK + "inp_gate", own.width), own)
    return layer.norm(layer.linear(gated, BLOCK + "proj", x.width), BLOCK + "post_norm")
