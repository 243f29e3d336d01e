"""The HTTP server: one engine loop, with a thin translation for each protocol."""
