"""Many prompts with one load: rows in, OpenAI's result lines out, and resuming."""
