"""Responses and Messages, as translations to a chat body and from an answer's events."""
