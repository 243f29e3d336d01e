"""Offline batches: reads input rows, writes results in OpenAI's batch format, and can resume."""
