"""Gemma 4's draft head, a file of its own. Its layers read the model's caches, and write none."""

from nopal.plugin import DraftHead, Scope, Value, hookimpl, ops


@hookimpl
def draft_head(x: Value, head: Scope, model: Scope) -> DraftHead | None:
    if (head.file.architecture, model.file.architecture) != ("gemma4-assistant", "gemma4"):
        return None
    c = head.config
    head.shared |= model.shared  # where its layers left their caches
    embedded = ops.scale(ops.embed(model.tensor("embedding")), model.config.scale_embedding)
    x = head.linear(ops.concat([embedded, x]), "nextn.pre_projection", c.hidden)
    for index in range(c.layers):
        x = head.layer(index).block(x)
    x = head.norm(x, "output_norm")
    logits = head.linear(x, "output" if head.has("output") else "embedding", model.config.vocab)
    return DraftHead(logits, head.linear(x, "nextn.post_projection", model.config.hidden))
