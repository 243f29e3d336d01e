"""The KV cache's bookkeeping: pages, prefixes, recurrent snapshots and offloading."""
