"""Tensor parallelism: a process for each device. The user's own process is rank 0."""
