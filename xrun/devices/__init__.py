"""Finds and chooses this machine's devices."""
