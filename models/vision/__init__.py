"""Vision towers, and how their images lie in a prompt."""
