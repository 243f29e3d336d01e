"""Several devices: one process each, with the user's own as rank 0."""
