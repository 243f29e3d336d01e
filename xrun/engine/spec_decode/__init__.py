"""Speculative decoding: where drafts come from, and how many to verify."""
