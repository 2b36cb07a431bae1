"""From logits to tokens, and the shape of a block of drafts."""
