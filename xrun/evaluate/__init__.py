"""Perplexity on a text, and how far one set of options moves a model from another."""
