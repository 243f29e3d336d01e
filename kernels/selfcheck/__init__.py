"""Checks and times the kernels on the user's own device."""
