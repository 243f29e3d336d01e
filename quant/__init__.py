"""Turns each disk format into a PackedWeight. Used only while loading."""
