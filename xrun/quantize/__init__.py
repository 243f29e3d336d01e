"""Writing a quantized checkpoint with auto-round."""
