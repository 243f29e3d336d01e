"""The HTTP server: one engine loop, and a thin adapter for each of the supported HTTP APIs."""
