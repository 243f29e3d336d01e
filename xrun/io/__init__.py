"""Text, JSON, atomic files, the cache and child processes."""
