"""GGUF files: their names, their headers, and their translation into transformers' terms."""
