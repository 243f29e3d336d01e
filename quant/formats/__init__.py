"""The ways that checkpoints store a weight."""
