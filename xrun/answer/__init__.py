"""Tokens to events: text, reasoning, tool calls and grammars."""
