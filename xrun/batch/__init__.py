"""Offline batches: rows in, result lines in OpenAI's batch format out, and resuming."""
