"""The engine: continuous batching over a paged KV cache. It works on token ids, not text."""
