"""xrun beside llama.cpp and OpenVINO. Run with `python -m benchmarks.compare`."""
