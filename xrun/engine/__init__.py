"""Continuous batching over a paged KV cache. All that goes in and out is token ids."""
