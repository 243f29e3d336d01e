"""Loads weights: each format on disk becomes one of the few layouts that kernels read."""
