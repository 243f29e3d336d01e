"""Checks of the machine, the kernels and the collectives."""
