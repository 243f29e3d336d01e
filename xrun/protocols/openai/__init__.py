"""The bodies of OpenAI's chat completions."""
