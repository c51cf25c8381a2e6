"""From logits to the next token, and where a reply ends."""
