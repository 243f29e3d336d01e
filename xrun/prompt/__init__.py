"""Turns chat messages into prompt tokens: chat templates, tokenizers and image preprocessing."""
