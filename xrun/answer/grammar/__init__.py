"""Structured output: schemas and tool calls as grammars, enforced by llguidance."""
