"""The forms in which models write tool calls, each with its sign, reader and grammar."""
