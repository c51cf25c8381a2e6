"""Latent attention: a token caches one short vector, which is every head's key and value.

The matrices that would expand it are applied to the queries and to the results instead.
"""

from nopal.plugin import Layer, ModelError, ModelFile, Tensor, Value, hookimpl, ops

ATTN = "blk.{layer}.attn_"
EPS = 1e-6  # of the two latents' norms, whatever the other norms have


def head_size(file: ModelFile, kind: str) -> int:
    """Of an expanded "key" or "value". In newer files, the plain keys describe the latent."""
    key = f"{{arch}}.attention.{kind}_length"
    return file.get(key + "_mla", int, 0) or file.get(key, int)


@hookimpl
def attention(x: Value, layer: Layer) -> Value:
    c, rope = layer.config, layer.rope
    rank, turned = layer.file.get("{arch}.attention.kv_lora_rank", int), rope.width
    if turned == c.head_size:
        raise ModelError(f"rope.dimension_count must be less than the head size, {c.head_size}")
    if layer.any_has("q"):
        q = layer.linear(x, "q", c.heads * c.head_size)
    else:
        q = _norm(layer.linear(x, ATTN + "q_a"), layer, "q_a_norm")
        q = layer.linear(q, ATTN + "q_b", c.heads * c.head_size)
    into_latent, from_latent = _expansions(layer, rank, c.head_size - turned)
    plain, placed = ops.split(q, [c.head_size - turned, turned], heads=c.heads)
    parts = [ops.linear_heads(plain, into_latent), ops.rope(placed, rope, turned)]
    latent, placed = layer.linears(x, ATTN + "kv_a_mqa", [rank, turned])
    k = ops.concat([_norm(latent, layer, "kv_a_norm"), ops.rope(placed, rope, turned)])
    v, _ = ops.split(k, [rank, turned])
    q = ops.concat(parts, heads=c.heads)
    mixed = ops.attend(q, k, v, k.width, scale=c.scale_scores, window=c.window)
    return layer.linear(ops.linear_heads(mixed, from_latent), "attn_output", c.hidden)


def _expansions(layer: Layer, rank: int, keys: int) -> tuple[Tensor, Tensor]:
    """Each head's matrix from a query to the latent, and from the latent to a value."""
    heads, values = layer.config.heads, head_size(layer.file, "value")
    if layer.has(ATTN + "k_b") or not layer.has(ATTN + "kv_b"):
        layer.ignore(ATTN + "kv_b")
        into = layer.tensor(ATTN + "k_b", (heads, rank, keys))
        return into, layer.tensor(ATTN + "v_b", (heads, values, rank))
    both, shape = layer.tensor(ATTN + "kv_b"), (heads, keys + values, rank)
    into = ops.view(both, shape, rows=range(keys), transposed=True)
    return into, ops.view(both, shape, rows=range(keys, keys + values))


def _norm(x: Value, layer: Layer, name: str) -> Value:
    return ops.rms_norm(x, layer.tensor(ATTN + name, (x.width,)), EPS)
