"""xrun beside llama.cpp. Run with `python -m benchmarks.compare`."""
