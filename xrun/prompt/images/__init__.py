"""Turns a prompt's images into the patches and placeholder tokens that the engine takes."""
