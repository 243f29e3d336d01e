"""GGUF support: file names, headers, and translation to transformers' config and tensor names."""
