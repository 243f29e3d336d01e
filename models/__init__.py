"""Shared layers, and a file for each `model_type` that puts them together."""
