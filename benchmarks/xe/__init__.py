"""What the kernels compile to on Arc, and the times that follow from it by arithmetic."""
