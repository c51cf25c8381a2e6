"""The draft head of Qwen3.5: one more layer of gated attention, after the model's own."""

from nopal.plugin import DraftHead, Scope, Value, hookimpl, ops

NEXT = "blk.{layer}.nextn."


@hookimpl
def draft_head(x: Value, head: Scope, model: Scope) -> DraftHead | None:
    layer, c = head.layer(head.config.layers), model.config
    whole_model = head.file is not model.file and head.layer(0).has("attn_norm")
    if head.file.architecture not in ("qwen35", "qwen35moe") or whole_model:
        return None
    if not layer.has(NEXT + "eh_proj"):
        return None
    own = layer.has(NEXT + "embed_tokens")
    table = (
        layer.tensor(NEXT + "embed_tokens", (c.vocab, c.hidden))
        if own
        else model.tensor("embedding")
    )
    both = [layer.norm(ops.embed(table), NEXT + "enorm"), layer.norm(x, NEXT + "hnorm")]
    x = layer.block(layer.linear(ops.concat(both), NEXT + "eh_proj", c.hidden))
    x = layer.norm(x, NEXT + "shared_head_norm")
    if layer.has(NEXT + "shared_head_head"):
        return DraftHead(layer.linear(x, NEXT + "shared_head_head", c.vocab), x)
    return DraftHead(model.linear(x, "output" if model.has("output") else "embedding"), x)
