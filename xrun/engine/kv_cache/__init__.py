"""The KV cache manager (block allocation, prefix caching), and the block copies that ranks run."""
