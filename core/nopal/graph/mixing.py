"""The ops in which a token's row depends on earlier tokens. `ops` exports them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nopal.checks import real, whole
from nopal.errors import InputError, ModelError
from nopal.files import Tensor
from nopal.graph import shapes, values
from nopal.graph.config import MAX_CONTEXT, MAX_HEADS, MAX_WIDTH
from nopal.graph.values import Value

MAX_TAPS = 64
MAX_TABLE_ROWS = (1 << 31) - 1
BLOCKS = (1, 2, 4, 8, 16, 32, 64)  # the sizes that divide a page


def attend(
    q: Value,
    k: Value,
    v: Value,
    head_size: int,
    *,
    scale: float | None = None,
    window: int = 0,
    softcap: float = 0.0,
    causal: bool = True,
    sinks: Tensor | None = None,
    blocks: Value | None = None,
    images_both_ways: bool = False,
) -> Value:
    """Attention over the cached keys and values. Query heads share KV heads in order.

    `scale` defaults to head_size ** -0.5. A query sees the last `window` keys, its own included,
    or all of them when that is 0; unless it is `causal`, it sees as far ahead too. `softcap`
    squeezes scores to softcap * tanh(score / softcap). `sinks` gives each head one more score,
    which takes a share of the softmax and has no value. With `blocks` from `choose_blocks`, a query
    sees only those, and the tokens after the last whole block. With `images_both_ways`, an image's
    tokens also see its later ones.

    The heads of v may be narrower than the keys. If `split` cut them from the start of each head of
    k, they take no room in the cache.
    """
    kv_heads = shapes.heads(k, head_size)
    heads = _check_queries(q, head_size, kv_heads, sinks)
    size, rest = divmod(shapes.value(v).width, kv_heads)
    if rest or size > head_size:
        raise ModelError(
            f"attend's keys and values differ in width: {shapes.width_of(k)} and "
            f"{shapes.width_of(v)}; the values must be {kv_heads} heads of at most {head_size}"
        )
    if any(isinstance(x, values.ChooseBlocks) for x in (q, k, v)):
        raise InputError("a result of choose_blocks goes to attend as `blocks`")
    if blocks is not None and not isinstance(blocks, values.ChooseBlocks):
        raise InputError(f"blocks must be a result of choose_blocks, not {blocks!r}")
    if blocks is not None and (window or images_both_ways or not causal):
        raise ModelError("attention over chosen blocks must be causal, and have no window")
    cut = isinstance(v, values.Slice) and (v.inputs[0], v.start, v.period) == (k, 0, head_size)
    return values.Attend(
        (q, k, *([] if cut and size < head_size else [v]), *([blocks] if blocks else [])),
        heads * size,
        int(head_size),
        head_size**-0.5 if scale is None else real("scale", scale),
        min(whole("window", window, 0, 1 << 64), MAX_CONTEXT),
        real("softcap", softcap, 0),
        bool(causal),
        sinks,
        both_ways=bool(images_both_ways and causal),
    )


def reattend(q: Value, earlier: Value, *, sinks: Tensor | None = None) -> Value:
    """Attend as an `earlier` result of `attend` did, to its cache, with new queries."""
    if not isinstance(earlier, values.Attend):
        raise InputError(f"reattend needs a result of attend, not {earlier!r}")
    if isinstance(q, values.ChooseBlocks):
        raise InputError("a result of choose_blocks goes to attend as `blocks`")
    width = _check_queries(q, earlier.head_size, earlier.kv_heads, sinks) * earlier.value_size
    source = earlier.source or earlier
    inputs = (q, source.blocks) if source.blocks else (q,)
    return replace(source, inputs=inputs, width=width, sinks=sinks, source=source)


def choose_blocks(q: Value, k: Value, block: int, count: int) -> Value:
    """The `count` best blocks of `block` tokens, among those that end at the token or before.

    k is one head, and its row at a block's last token is that block's key. A block's score is the
    sum over the heads of q of max(q @ key, 0). A tie goes to the earlier block.
    """
    shapes.heads(q, shapes.value(k).width)
    if whole("the tokens in a block", block, 1, MAX_CONTEXT) not in BLOCKS:
        raise ModelError(f"a block must be a power of two up to {BLOCKS[-1]} tokens, not {block}")
    return values.ChooseBlocks(
        (q, k), whole("the number of blocks", count, 1, MAX_WIDTH), int(block)
    )


def conv(
    x: Value, weight: Tensor | Sequence[float], bias: Tensor | None = None, *, dilation: int = 1
) -> Value:
    """Convolve each column over the last few tokens, which are `dilation` apart.

    `weight` is (columns, taps), oldest first; or a list of taps that all the columns share.
    """
    width = shapes.value(x).width
    shapes.expect(bias, (width,))
    apart = int(dilation) if whole("dilation", dilation, 1, MAX_TAPS) > 1 else None
    if isinstance(weight, list | tuple):
        whole("the number of taps", len(weight), 1, MAX_TAPS)
        shared = np.array([real("a tap", tap) for tap in weight], np.float32)
        return values.Conv((x,), width, shared, bias, apart)
    weight = shapes.tensor(weight)
    taps = whole(f"the number of taps in {weight.name}", shapes.matrix(weight)[1], 1, MAX_TAPS)
    shapes.expect(weight, (width, taps))
    return values.Conv((x,), width, weight, bias, apart)


def scan(
    q: Value,
    k: Value,
    v: Value,
    decay: Value,
    head_size: int,
    *,
    beta: Value | None = None,
    scale: float | None = None,
    grouped: bool = False,
) -> Value:
    """A gated recurrence: S = exp(decay) * S + outer(k, v), and the result is scale * q @ S.

    `decay` has a value for each head of v, and each has its own S. Value head h uses key head
    h % key_heads; or, if `grouped`, neighbours share one. With `beta`, as wide as `decay`, v is
    first replaced by beta * (v - k @ S), on the decayed S: the delta rule. `head_size` is that of q
    and k, and `scale` defaults to its inverse root.
    """
    shapes.same_width("scan's queries and keys", q, k)
    key_heads, heads = shapes.heads(k, head_size), shapes.value(decay).width
    if heads % key_heads or shapes.value(v).width % heads:
        raise ModelError(
            f"scan has {shapes.width_of(decay)} decays, one for each value head; that must be a "
            f"multiple of its {key_heads} key heads, and divide the values' {shapes.width_of(v)}"
        )
    shapes.heads(v, v.width // heads)
    if beta is not None:
        shapes.same_width("scan's decay and beta", decay, beta)
    inputs = (q, k, v, decay) if beta is None else (q, k, v, decay, beta)
    factor = head_size**-0.5 if scale is None else real("scale", scale)
    return values.Scan(
        inputs, v.width, int(head_size), v.width // heads, factor, True if grouped else None
    )


def embed_ngrams(
    weight: Tensor,
    *,
    multipliers: Sequence[int],
    orders: Sequence[int],
    offsets: Sequence[int],
    sizes: Sequence[int],
    boundary: int,
) -> Value:
    """A row of `weight` for each head, side by side, chosen by a hash of recent ids.

    Head h takes the XOR of id * multiplier over the last `orders[h]` ids, the token's own first,
    and reads row `offsets[h] + hash % sizes[h]`. Earlier ids are read as `boundary` from the
    nearest that is one, and before the text.
    """
    if len(shapes.tensor(weight).shape) != 2 or weight.shape[0] > MAX_TABLE_ROWS:
        raise ModelError(
            f"the tensor {weight.name} has shape {weight.shape}; expected a matrix of at most "
            f"{MAX_TABLE_ROWS} rows"
        )
    rows, columns = weight.shape
    longest = whole("the number of multipliers", len(multipliers), 1, MAX_TAPS)
    heads = whole(
        "the number of n-gram heads", len(orders), 1, min(MAX_HEADS, MAX_WIDTH // columns)
    )
    if not heads == len(offsets) == len(sizes):
        raise ModelError(f"{heads} n-gram heads have {len(offsets)} offsets and {len(sizes)} sizes")
    for order, offset, size in zip(orders, offsets, sizes, strict=True):
        whole("an n-gram's order", order, 1, longest)
        first = whole(f"a head's first row in {weight.name}", offset, 0, rows - 1)
        whole(f"a head's number of rows in {weight.name}", size, 1, rows - first)
    factors = [whole("a multiplier", factor, 0, (1 << 64) - 1) for factor in multipliers]
    return values.EmbedNgrams(
        (),
        heads * columns,
        weight,
        np.array(factors, np.uint64).view(np.int64),
        np.array(orders, np.int64),
        np.array(offsets, np.int64),
        np.array(sizes, np.int64),
        whole("the boundary's id", boundary, 0, MAX_WIDTH),
    )


def _check_queries(q: Value, head_size: int, kv_heads: int, sinks: Tensor | None) -> int:
    heads = shapes.heads(q, head_size)
    if heads % kv_heads:
        raise ModelError(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    shapes.expect(sinks, (heads,))
    return heads
