"""The KV cache manager, and the copies that it orders on each rank."""
