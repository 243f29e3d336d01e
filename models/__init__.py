"""The model families, and the layers that they are built from."""
