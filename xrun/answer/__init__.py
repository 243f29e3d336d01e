"""Parses generated tokens into text, reasoning and tool calls, and enforces structured output."""
