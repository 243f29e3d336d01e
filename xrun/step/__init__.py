"""The forward step: its buffers, its shapes and the drafters' passes."""
