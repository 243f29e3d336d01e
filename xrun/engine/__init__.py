"""The loop: a static batch of slots over a paged cache, in token ids."""
