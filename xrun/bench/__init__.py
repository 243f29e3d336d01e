"""Throughput and latency, measured as `vllm bench serve` measures them."""
