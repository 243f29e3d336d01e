"""The HTTP APIs. Each is an `ApiProtocol` that parses a body into a `ChatRequest`."""
