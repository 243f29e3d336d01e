"""The HTTP server: one loop, with a thin translation for each dialect."""
